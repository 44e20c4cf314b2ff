import type { Plan } from "../api/schema";
import { countOf, formatBytes, formatNorm, formatTime } from "../format";
import { rowWords } from "../tables/recipeWords";
import { type Lane, PHASES } from "./lanes";

interface Props {
  plan: Plan;
  lane: Lane | undefined;
  bucket: number;
  x: number;
  y: number;
}

/** The figures of one bucket on one rank, in a box under the point `x`, `y`. */
export function Readout({ plan, lane, bucket, x, y }: Props) {
  const [timing, planned] = [lane?.buckets[bucket], plan.buckets[bucket]];
  if (lane === undefined || timing === undefined || planned === undefined) return null;
  const last = timing.last_parameter === null ? undefined : planned.parameters[timing.last_parameter];
  return (
    <div class="readout" role="tooltip" style={{ "--x": `${x}px`, top: `${y + 6}px` }}>
      <strong>
        Bucket {bucket} on rank {lane.rank}
      </strong>
      <p>
        {countOf(planned.parameters.length, "parameter")} · {formatBytes(timing.bytes_sent)} sent
        {timing.rows !== null && ` · ${rowWords(timing.rows, timing.strategy)}`}
        {timing.norm !== null && ` · norm ${formatNorm(timing.norm)}`}
      </p>
      <dl>
        {PHASES.map(({ name, label, from, to }) => (
          <div key={name}>
            <dt class={`key ${name}`}>{label}</dt>
            <dd>{formatTime(timing[to] - timing[from])}</dd>
          </div>
        ))}
      </dl>
      {last !== undefined && (
        <p>
          Last to arrive: <code>{last}</code>
        </p>
      )}
    </div>
  );
}
