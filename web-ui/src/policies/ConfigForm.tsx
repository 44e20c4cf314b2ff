import { useId } from "preact/hooks";

import { Prose } from "../Prose";
import { type Entries, entryOf, type Field, hintFor } from "./schema";

interface Props {
  fields: Field[];
  entries: Entries;
  onChange: (entries: Entries) => void;
}

/** An input for each key of a config. */
export function ConfigForm({ fields, entries, onChange }: Props) {
  return (
    <>
      {fields.map((field) => (
        <Input
          key={field.key}
          field={field}
          entry={entries.get(field.key) ?? ""}
          onChange={(entry) => onChange(new Map(entries).set(field.key, entry))}
        />
      ))}
    </>
  );
}

function Input({ field, entry, onChange }: { field: Field; entry: string; onChange: (entry: string) => void }) {
  const id = useId();
  const { key, description, isRequired, fallback, choices, types } = field;
  const unset = isRequired ? "required" : fallback === "" ? "default" : `default: ${fallback}`;
  const shared = { id, value: entry, required: isRequired, "aria-describedby": `${id}-help` };
  const isNested = types.includes("array") || types.includes("object");
  return (
    <div class="field">
      <label for={id}>
        <code>{key}</code>
      </label>
      {choices === null ? (
        <input
          {...shared}
          placeholder={unset}
          autocomplete="off"
          spellcheck={false}
          onInput={(event) => onChange(event.currentTarget.value)}
        />
      ) : (
        <select {...shared} onChange={(event) => onChange(event.currentTarget.value)}>
          <option value="">({unset})</option>
          {choices.map((choice) => (
            <option key={entryOf(field, choice)} value={entryOf(field, choice)}>
              {entryOf(field, choice)}
            </option>
          ))}
        </select>
      )}
      <p id={`${id}-help`}>
        <Prose text={description} /> {isNested && `Type ${hintFor(field)}.`}
      </p>
    </div>
  );
}
