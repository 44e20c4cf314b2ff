import type { Summary } from "../api/schema";
import { countOf, formatShare, formatTime } from "../format";
import { sum } from "../numbers";

/** How much of the time is lost to communication, and where the rest goes. */
export function Headline({ summary, isPaused }: { summary: Summary; isPaused: boolean }) {
  const { mean, lost_share: share } = summary;
  if (mean === null || share === null) {
    return (
      <section class="card headline" aria-label="Headline">
        <h2>Measuring</h2>
        <p>The first step has no step before it to be timed from.</p>
      </section>
    );
  }
  const { wait_before_us: waitUs, backward_us: backwardUs, exposed_us: exposedUs } = mean;
  const parts = [
    { name: "rest", label: "Forward and the rest", us: Math.max(mean.step_us - waitUs - backwardUs - exposedUs, 0) },
    { name: "wait-before", label: "Waiting before", us: waitUs },
    { name: "backward", label: "Backward", us: backwardUs },
    { name: "exposed", label: "Exposed", us: exposedUs },
  ];
  const stepUs = Math.max(sum(parts.map(({ us }) => us)), 1);
  return (
    <section class="card headline" aria-label="Headline">
      <h2>
        {summary.unseen_share > 0 && "At least "}
        <strong>{formatShare(share)}</strong> of the time is lost to communication
      </h2>
      <p>
        A rank waits {formatTime(waitUs + exposedUs)} a step for transfers and for its peers, before backward and after
        it. Means of {countOf(summary.steps, "step")}.{" "}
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
