import type { Plan } from "../api/schema";
import { formatTime } from "../format";
import { Parameters } from "../tables/Parameters";
import type { Lane } from "./lanes";
import { HEADING_PX, type Rows } from "./rows";

/** The distance between the numbers of rows that are too thin for names. */
const NUMBER_SPACING_PX = 24;

interface Props {
  plan: Plan;
  lanes: Lane[];
  rows: Rows;
  top: number;
  bottom: number;
  marked: number | null;
}

/** The text beside the rows from `top` to `bottom`: each rank's heading, and its buckets' names. */
export function Labels({ plan, lanes, rows, top, bottom, marked }: Props) {
  const every = rows.areNamed ? 1 : 10 * Math.ceil(NUMBER_SPACING_PX / rows.rowHeight / 10);
  return (
    <>
      {rows.between(top, bottom).map(({ lane: index, buckets }) => {
        const lane = lanes[index];
        if (lane === undefined) return null;
        const place = (bucket: number) => ({
          top: `${HEADING_PX + bucket * rows.rowHeight}px`,
          height: `${Math.max(rows.rowHeight, 2)}px`,
        });
        return (
          <section
            key={lane.rank}
            class="lane"
            aria-label={`Rank ${lane.rank}`}
            style={{ top: `${index * rows.laneHeight}px`, height: `${rows.laneHeight}px` }}
          >
            <h3>
              Rank {lane.rank}
              <span>
                backward {formatTime(lane.backward_us)} · exposed {formatTime(lane.exposed_us)}
                {lane.wait_before_us > 0 && ` · waited before ${formatTime(lane.wait_before_us)}`}
                {lane.overflowed && " · overflowed"}
                {lane.skipped_batch && " · skipped its batch"}
              </span>
            </h3>
            {marked !== null && marked < rows.buckets && <div class="marked" style={place(marked)} />}
            <ol>
              {buckets
                .filter((bucket) => bucket % every === 0)
                .map((bucket) => (
                  <li key={bucket} style={place(bucket)}>
                    <span class="index">{bucket}</span>
                    {rows.areNamed && <Parameters names={plan.buckets[bucket]?.parameters ?? []} />}
                  </li>
                ))}
            </ol>
          </section>
        );
      })}
    </>
  );
}
