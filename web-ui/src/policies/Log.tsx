import type { LogLine } from "../api/schema";
import type { Keyed } from "../feed/policyHistory";
import { formatCount } from "../format";

/** What the policies wrote, newest first. */
export function Log({ lines }: { lines: Keyed<LogLine>[] }) {
  return (
    <section class="card log" aria-label="Log">
      <header>
        <h2>Log</h2>
        <p>{lines.length === 0 ? "No policy has written anything." : "What the policies wrote, newest first"}</p>
      </header>
      {lines.length > 0 && (
        <ul tabIndex={0}>
          {lines.map(({ key, step, rank, policy, level, text }) => (
            <li key={key}>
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
