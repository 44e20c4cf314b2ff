import type { BucketTiming, Plan, RankTiming, Step } from "../feed/records";
import { countOf, formatBytes, formatCount, formatTick, formatTime } from "../format";
import { TimeAxis } from "./timeAxis";

/** Every row is several elements, redrawn with each step; a browser cannot keep up with many more. */
const MOST_ROWS = 1024;

const LEGEND = [
  ["ready", "Ready"],
  ["queued", "Queued"],
  ["reducing", "Reducing"],
  ["backward-end", "End of backward"],
  ["exposed", "Exposed time"],
] as const;

interface Props {
  plan: Plan;
  step: Step;
  isPaused: boolean;
  onTogglePause: () => void;
}

/** One step in time: for each rank, a row a bucket. */
export function Waterfall({ plan, step, isPaused, onTogglePause }: Props) {
  const ranks = step.ranks.slice(0, Math.max(1, Math.floor(MOST_ROWS / plan.buckets.length)));
  const axis = new TimeAxis(ranks);
  return (
    <section class="card waterfall" aria-label="Waterfall">
      <header>
        <h2>Step {formatCount(step.step)}</h2>
        <ul class="legend">
          {LEGEND.map(([mark, label]) => (
            <li key={mark}>
              <i class={`mark ${mark}`} />
              {label}
            </li>
          ))}
        </ul>
        <button type="button" onClick={onTogglePause}>
          {isPaused ? "Resume" : "Pause"}
        </button>
      </header>
      <div class="axis">
        {axis.ticks.map((tick) => (
          <span key={tick} style={axis.at(tick)}>
            {formatTick(tick)}
          </span>
        ))}
      </div>
      {ranks.map((timing) => (
        <Rank key={timing.rank} plan={plan} timing={timing} axis={axis} />
      ))}
      {ranks.length < step.ranks.length && (
        <p>
          The first {ranks.length} of {countOf(step.ranks.length, "rank")} are drawn. All other figures cover every
          rank.
        </p>
      )}
    </section>
  );
}

function Rank({ plan, timing, axis }: { plan: Plan; timing: RankTiming; axis: TimeAxis }) {
  const { rank, backward_us, exposed_us, buckets } = timing;
  return (
    <section class="rank" aria-label={`Rank ${rank}`}>
      <header>
        <h3>Rank {rank}</h3>
        <p>
          backward {formatTime(backward_us)} · exposed {formatTime(exposed_us)}
        </p>
      </header>
      <div class="rows" role="list">
        <div class="backdrop">
          {axis.ticks.map((tick) => (
            <i key={tick} class="gridline" style={axis.at(tick)} />
          ))}
          <i class="mark exposed" style={axis.between(backward_us, backward_us + exposed_us)} />
          <i class="mark backward-end" style={axis.at(backward_us)} />
        </div>
        {buckets.map((bucket, index) => (
          <Row
            key={index}
            index={index}
            parameters={plan.buckets[index]?.parameters ?? []}
            timing={bucket}
            axis={axis}
          />
        ))}
      </div>
    </section>
  );
}

interface RowProps {
  index: number;
  parameters: string[];
  timing: BucketTiming;
  axis: TimeAxis;
}

function Row({ index, parameters, timing: { ready_us, start_us, end_us, bytes_sent }, axis }: RowProps) {
  const description =
    `Bucket ${index}: ready at ${formatTime(ready_us)}, queued for ${formatTime(Math.max(start_us - ready_us, 0))}, ` +
    `reducing for ${formatTime(end_us - start_us)}, ${formatBytes(bytes_sent)} sent`;
  return (
    <div class="row" role="listitem" title={description}>
      <div class="label">
        <span class="index">{index}</span>
        <code>{parameters[0]}</code>
        {parameters.length > 1 && <span>+{parameters.length - 1}</span>}
      </div>
      <div class="track">
        <i class="mark queued" style={axis.between(ready_us, start_us)} />
        <i class="mark reducing" style={axis.between(start_us, end_us)} />
        <i class="mark ready" style={axis.at(ready_us)} />
      </div>
    </div>
  );
}
