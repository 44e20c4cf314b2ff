// A config's JSON Schema as the fields of a form. A guest wrote the schema, so nothing about its shape is taken on
// trust. The policy itself judges the values; this only turns what was typed into JSON.

const MOST_FIELDS = 64;
const MOST_DEPTH = 2;

/** One key of a config. */
export interface Field {
  key: string;
  description: string;
  isRequired: boolean;
  /** The default as it would be typed; empty if there is none. */
  fallback: string;
  /** The JSON types that it may have, but for null; none if the schema does not say. */
  types: string[];
  /** The values to choose from, if they are few. */
  choices: unknown[] | null;
}

/** What was typed into each field, by key. An empty field leaves its key out. */
export type Entries = ReadonlyMap<string, string>;

type JsonObject = Record<string, unknown>;

const objectOf = (value: unknown): JsonObject =>
  typeof value === "object" && value !== null && !Array.isArray(value) ? (value as JsonObject) : {};
const listOf = (value: unknown): unknown[] => (Array.isArray(value) ? value : value === undefined ? [] : [value]);

export function descriptionOf(schema: unknown): string {
  const { description } = objectOf(schema);
  return typeof description === "string" ? description : "";
}

/**
 * The values that a schema allows, with undefined for any that it does not list. An enum has an option for each
 * documented variant and one for all others, and an optional enum has those within an option of its own.
 */
function constantsOf(schema: JsonObject, depth: number): unknown[] {
  if (Array.isArray(schema.enum)) return listOf(schema.enum);
  if (schema.type === "null") return [null];
  const options = depth < MOST_DEPTH ? listOf(schema.oneOf ?? schema.anyOf) : [];
  return options.length === 0 ? [schema.const] : options.flatMap((option) => constantsOf(objectOf(option), depth + 1));
}

/** The constants that a schema allows, where it allows nothing else. */
function choicesOf(schema: JsonObject, types: string[]): unknown[] | null {
  if (types.join() === "boolean" && schema.enum === undefined) return [true, false];
  const constants = constantsOf(schema, 0).filter((choice) => choice !== null);
  return constants.length > 0 && !constants.includes(undefined) ? constants : null;
}

/** The fields of a form; null if a form cannot express the schema, and the config must be typed as JSON. */
export function fieldsOf(configSchema: unknown): Field[] | null {
  const root = objectOf(configSchema);
  const properties = Object.entries(objectOf(root.properties));
  if (root.additionalProperties !== false || properties.length > MOST_FIELDS) return null;
  return properties.map(([key, property]) => {
    const schema = objectOf(property);
    const types = listOf(schema.type).filter((type): type is string => typeof type === "string" && type !== "null");
    const field = {
      key,
      description: descriptionOf(schema),
      isRequired: listOf(root.required).includes(key),
      types,
      choices: choicesOf(schema, types),
    };
    return { ...field, fallback: entryOf(field, schema.default) };
  });
}

/** A value as it would be typed into a field. */
export function entryOf({ types, choices }: Pick<Field, "types" | "choices">, value: unknown): string {
  if (value === undefined || value === null) return "";
  return typeof value === "string" && (choices !== null || types.includes("string")) ? value : JSON.stringify(value);
}

export function entriesOf(fields: Field[], config: unknown): Entries {
  const values = new Map(Object.entries(objectOf(config)));
  return new Map(fields.map((field) => [field.key, entryOf(field, values.get(field.key))]));
}

/** Throws an error that names `what` if the text is not JSON. */
export function parseJson(text: string, what: string, example: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    throw new Error(`${what} must be ${example}`);
  }
}

/** What a field takes, for a person. */
export function hintFor({ types }: Field): string {
  if (types.includes("array")) return "a JSON list";
  if (types.includes("object")) return "a JSON object";
  return types.includes("integer") ? "a whole number" : types.includes("number") ? "a number" : "JSON";
}

function valueOf(field: Field, entry: string): unknown {
  if (field.choices !== null) return field.choices.find((choice) => entryOf(field, choice) === entry);
  const takesNumber = field.types.includes("number") || field.types.includes("integer");
  if (takesNumber && entry.trim() !== "" && Number.isFinite(Number(entry))) return Number(entry);
  return field.types.includes("string") ? entry : parseJson(entry, `\`${field.key}\``, hintFor(field));
}

/** The config that a form holds. Throws an error that names the key at fault. */
export function configOf(fields: Field[], entries: Entries): JsonObject {
  return Object.fromEntries(
    fields.flatMap((field) => {
      const entry = entries.get(field.key) ?? "";
      return entry === "" ? [] : [[field.key, valueOf(field, entry)]];
    }),
  );
}
