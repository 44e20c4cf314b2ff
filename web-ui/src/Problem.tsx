import { Prose } from "./Prose";

/** Why something that the reader asked for failed, if it did. */
export function Problem({ cause }: { cause: string | null }) {
  if (cause === null) return null;
  return (
    <p class="problem" role="alert">
      <Prose text={cause} />
    </p>
  );
}
