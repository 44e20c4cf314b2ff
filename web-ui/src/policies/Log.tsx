import type { LogLine } from "../api/schema";
import { formatCount } from "../format";

/** What the policies wrote, newest first. */
export function Log({ lines }: { lines: LogLine[] }) {
  return (
    <section class="card log" aria-label="Log">
      <header>
        <h2>Log</h2>
        <p>{lines.length === 0 ? "No policy has written anything." : "What the policies wrote, newest first"}</p>
      </header>
      {lines.length > 0 && (
        <ul tabIndex={0}>
          {lines.map(({ step, rank, policy, level, text }, index) => (
            <li key={index}>
              <span class="muted">
                step {formatCount(step)} · rank {rank} · <bdi>{policy}</bdi>
              </span>{" "}
              {level !== "info" && <span class={`badge ${level}`}>{level}</span>} <code>{text}</code>
            </li>
          ))}
        </ul>
      )}
    </section>
  );
}
