import { formatCount } from "../format";

/** A parameter's name. Where it is too long it loses its start, which tells the least. */
export function Name({ name }: { name: string }) {
  return (
    <span class="parameter" title={name}>
      <code>{name}</code>
    </span>
  );
}

/** A bucket's parameters in one line: the first, and how many follow. */
export function Parameters({ names }: { names: string[] }) {
  return (
    <span class="parameters">
      <Name name={names[0] ?? ""} />
      {names.length > 1 && <span class="muted">+{formatCount(names.length - 1)}</span>}
    </span>
  );
}
