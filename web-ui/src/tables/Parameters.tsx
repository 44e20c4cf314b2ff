import { formatCount } from "../format";

/** A bucket's parameters in one line: the first, and how many follow. */
export function Parameters({ names }: { names: string[] }) {
  return (
    <span class="parameters">
      <code>{names[0]}</code>
      {names.length > 1 && <span class="muted">+{formatCount(names.length - 1)}</span>}
    </span>
  );
}
