agent:
  id: chart-agent
  description: Draws charts.

capabilities:
  - name: draw_bar_chart
    description: Draws a bar chart of some numbers, as a PNG image.
    input_schema:
      type: object
      required: [values]
      additionalProperties: false
      properties:
        values: {type: array, minItems: 1, maxItems: 100, items: {type: number, minimum: 0}}
