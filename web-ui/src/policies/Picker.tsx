import type { Policy, PolicyChoice } from "../api/schema";
import { Prose } from "../Prose";
import { ConfigForm } from "./ConfigForm";
import { type Draft, draftOf, type Kind, kindOf } from "./drafts";
import { descriptionOf } from "./schema";

const TITLES: Record<Kind, string> = { bucketing: "Bucketing", reduction: "Reduction" };

interface Props {
  kind: Kind;
  library: Policy[];
  inUse: PolicyChoice | null;
  /** Without one, the policy in use is shown. */
  draft: Draft | undefined;
  onChange: (draft: Draft) => void;
}

/** The choice of one kind of policy, with the form for its config. */
export function Picker({ kind, library, inUse, draft, onChange }: Props) {
  const offered = library.filter((policy) => kindOf(policy) === kind);
  const listed = offered.find(({ name, sha256 }) => name === inUse?.name && sha256 === inUse.sha256);
  const shown = draft ?? (listed && draftOf(listed, inUse));
  const choose = (name: string) => {
    const policy = offered.find((one) => one.name === name);
    if (policy !== undefined) onChange(draftOf(policy, inUse));
  };
  return (
    <fieldset>
      <legend>{TITLES[kind]}</legend>
      <select
        aria-label={`${TITLES[kind]} policy`}
        value={shown?.policy.name ?? ""}
        onChange={(event) => choose(event.currentTarget.value)}
      >
        {shown === undefined && <option value="">{inUse === null ? "(none)" : `${inUse.name} (in use)`}</option>}
        {offered.map(({ name, builtin }) => (
          <option key={name} value={name}>
            {builtin ? name : `${name} (uploaded)`}
          </option>
        ))}
      </select>
      <p>
        <Prose text={descriptionOf(shown?.policy.config_schema)} />
      </p>
      {shown?.fields === null && (
        <textarea
          aria-label={`${TITLES[kind]} config as JSON`}
          rows={4}
          spellcheck={false}
          value={shown.json}
          onInput={(event) => onChange({ ...shown, json: event.currentTarget.value })}
        />
      )}
      {shown?.fields && (
        <ConfigForm
          fields={shown.fields}
          entries={shown.entries}
          onChange={(entries) => onChange({ ...shown, entries })}
        />
      )}
    </fieldset>
  );
}
