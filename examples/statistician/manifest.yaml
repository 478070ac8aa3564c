# No endpoint: `reach run` picks a free port and gives it to the agent as PORT.
agent:
  id: statistician
  description: Does arithmetic on lists of numbers.

capabilities:
  - name: describe_numbers
    description: Count, mean, minimum and maximum of some numbers.
    # The sidecar enforces this, so the agent needs no checks of its own.
    input_schema:
      type: object
      required: [values]
      additionalProperties: false
      properties:
        values: {type: array, minItems: 1, items: {type: number}}
        in_words: {type: boolean, description: Also have a writer phrase the figures.}
