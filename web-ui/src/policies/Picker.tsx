import type { Policy, PolicyChoice } from "../api/schema";
import { formatHash } from "../format";
import { Prose } from "../Prose";
import { ConfigForm } from "./ConfigForm";
import { type Draft, draftOf, type Kind, kindOf } from "./drafts";
import { descriptionOf } from "./schema";

const TITLES: Record<Kind, string> = { bucketing: "Bucketing", reduction: "Reduction" };

interface Props {
  kind: Kind;
  /** Null until the job has listed it, for which it may have to compile. */
  library: Policy[] | null;
  inUse: PolicyChoice | null;
  /** Without one, the policy in use is shown. */
  draft: Draft | undefined;
  onChoose: (policy: Policy) => void;
  onChange: (draft: Draft) => void;
}

/** The choice of one kind of policy, with the form for its config. */
export function Picker({ kind, library, inUse, draft, onChoose, onChange }: Props) {
  const offered = (library ?? []).filter((policy) => kindOf(policy) === kind);
  const listed = offered.find(({ name, sha256 }) => name === inUse?.name && sha256 === inUse.sha256);
  const shown = draft ?? (listed && draftOf(listed, inUse));
  const unlisted = inUse === null ? "(none)" : `${inUse.name} (in use, build ${formatHash(inUse.sha256)})`;
  const choose = (name: string) => {
    const policy = offered.find((one) => one.name === name);
    if (policy !== undefined) onChoose(policy);
  };
  return (
    <fieldset>
      <legend>{TITLES[kind]}</legend>
      <select
        aria-label={`${TITLES[kind]} policy`}
        value={shown?.policy.name ?? ""}
        disabled={library === null}
        onChange={(event) => choose(event.currentTarget.value)}
      >
        {shown === undefined && <option value="">{library === null ? "Loading the policies…" : unlisted}</option>}
        {offered.map(({ name, sha256, builtin }) => (
          <option key={name} value={name}>
            {builtin ? name : `${name} (uploaded), build ${formatHash(sha256)}`}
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
