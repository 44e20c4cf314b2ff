import type { Summary } from "../api/schema";
import { countOf, formatShare, formatTime } from "../format";
import { sum } from "../numbers";

/** How much of a step is lost to communication, and where the rest goes. */
export function Headline({ summary, isPaused }: { summary: Summary; isPaused: boolean }) {
  const [backwardUs, exposedUs] = [summary.backward_us?.p50 ?? 0, summary.exposed_us?.p50 ?? 0];
  if (summary.step_us === null) {
    return (
      <section class="card headline" aria-label="Headline">
        <h2>Measuring</h2>
        <p>A step's time is known once the next one begins.</p>
      </section>
    );
  }
  const parts = [
    { name: "rest", label: "Forward and the rest", us: Math.max(summary.step_us.p50 - backwardUs - exposedUs, 0) },
    { name: "backward", label: "Backward", us: backwardUs },
    { name: "exposed", label: "Exposed", us: exposedUs },
  ];
  const stepUs = Math.max(sum(parts.map(({ us }) => us)), 1);
  return (
    <section class="card headline" aria-label="Headline">
      <h2>
        <strong>{formatShare(exposedUs / stepUs)}</strong> of a step is lost to communication
      </h2>
      <p>
        After backward, a rank waits {formatTime(exposedUs)} for transfers and for its peers. Medians of{" "}
        {countOf(summary.steps, "step")} under plan {summary.plan_version}.{" "}
        {isPaused && <span class="badge">Paused</span>}
      </p>
      <div class="anatomy" aria-hidden="true">
        {parts.map(({ name, us }) => (
          <span key={name} class={name} style={{ width: `${(100 * us) / stepUs}%` }} />
        ))}
      </div>
      <dl>
        {parts.map(({ name, label, us }) => (
          <div key={name}>
            <dt class={`key ${name}`}>{label}</dt>
            <dd>{formatTime(us)}</dd>
          </div>
        ))}
      </dl>
    </section>
  );
}
