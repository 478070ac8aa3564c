# No endpoint: `reach run` picks a free port and gives it to the agent as PORT.
agent:
  id: report-writer
  description: Turns numbers into prose.

capabilities:
  - name: write_report
    description: A one-line report on some numbers.
    input_schema:
      type: object
      required: [title, values]
      properties:
        title: {type: string}
        values: {type: array, minItems: 1, items: {type: number}}
        in_words: {type: boolean, description: Passed on to the statistician.}

  - name: phrase_figures
    description: Puts ready-made figures into a sentence.
    input_schema:
      type: object
      required: [count, mean, min, max]
      additionalProperties: {type: number}
