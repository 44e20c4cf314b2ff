import type { FaultStatus } from "../api/schema";

/** A policy's latest failure, and what became of the job. */
export function FaultNotice({ fault: { text, latest } }: { fault: FaultStatus }) {
  return (
    <section class="notice warning fault" aria-label="Fault">
      <strong>{text}</strong>
      <details>
        <summary>{latest.error.split("\n", 1)[0]}</summary>
        <pre>{latest.error}</pre>
      </details>
    </section>
  );
}
