// Makes up a value for a JSON Schema, as a start for a payload.

const DEEPEST = 6;
const MOST_ITEMS = 10;
const LONGEST_TEXT = 200;
const FORMATS = {
  date: "2030-01-01",
  "date-time": "2030-01-01T12:00:00Z",
  email: "name@example.org",
  uri: "https://example.org/",
  uuid: "00000000-0000-4000-8000-000000000000",
};

export function exampleFor(root) {
  // A schema that refers to itself many times over could otherwise take for ever.
  let budget = 500;

  function of(schema, depth) {
    if (!schema || depth > DEEPEST || budget-- <= 0) return null;
    const given = [schema.const, schema.examples?.[0], schema.default, schema.enum?.[0]].find(
      (value) => value !== undefined,
    );
    if (given !== undefined) return given;
    const inner = (other) => of(other, depth + 1);
    if (schema.$ref)
      return inner(
        schema.$ref
          .split("/")
          .slice(1)
          .reduce((part, name) => part?.[name], root),
      );
    const parts = schema.allOf ?? (schema.anyOf ?? schema.oneOf)?.slice(0, 1) ?? [];
    const type = [schema.type].flat().find((name) => name !== "null");
    if (parts.length === 1 && !type && !schema.properties) return inner(parts[0]);
    switch (type ?? "object") {
      case "string":
        return (
          FORMATS[schema.format] ??
          "text".padEnd(Math.min(plain(schema.minLength ?? 0), LONGEST_TEXT), "x").slice(0, plain(schema.maxLength))
        );
      case "number":
      case "integer":
        return numberFor(schema);
      case "boolean":
        return true;
      case "array": {
        const length = Math.min(plain(schema.minItems) || 1, MOST_ITEMS);
        return (
          schema.prefixItems?.map(inner) ?? (schema.items ? Array.from({ length }, () => inner(schema.items)) : [])
        );
      }
      default: {
        const fields = Object.entries(schema.properties ?? {}).map(([name, field]) => [name, inner(field)]);
        return Object.assign(Object.fromEntries(fields), ...parts.map(inner));
      }
    }
  }

  return of(root ?? {}, 0);
}

/** The schema's numbers can be raw JSON. */
const plain = (number) => (number?.rawJSON ? Number(number.rawJSON) : number);

function numberFor({ type, minimum, maximum, exclusiveMinimum, exclusiveMaximum }) {
  if (minimum !== undefined) return minimum;
  const [above, below] = [plain(exclusiveMinimum) ?? -Infinity, plain(exclusiveMaximum ?? maximum) ?? Infinity];
  const middle = type === "integer" ? maximum : (above + below) / 2;
  return [1, Math.floor(above) + 1, Math.ceil(below) - 1].find((value) => value > above && value < below) ?? middle;
}
