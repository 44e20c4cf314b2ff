import { withQuery } from "../api/client";
import type { Trace } from "../api/schema";
import type { Source } from "../feed/source";
import { formatCount } from "../format";
import { Problem } from "../Problem";
import { Icon } from "../shell/Icon";
import { useAction } from "../useAction";

const STEPS = 10;

interface Props {
  source: Source;
  until: number;
  rank: number | null;
  reachable: boolean;
  disabled: boolean;
}

/** The step that an event belongs to; none for those that name the tracks. */
const stepOf = (event: Trace["traceEvents"][number]) => (event.args as { step?: number } | undefined)?.step;

/** The steps up to `until` of a trace that has that step. */
function excerpt(trace: Trace | null, until: number): Trace | null {
  if (!trace?.traceEvents.some((event) => stepOf(event) === until)) return null;
  const isWanted = (step = until) => step <= until && step > until - STEPS;
  return { traceEvents: trace.traceEvents.filter((event) => isWanted(stepOf(event))) };
}

/** Saves the steps up to `until` for Perfetto. A plain link could not send the token. */
export function TraceButton({ source, until, rank, reachable, disabled }: Props) {
  const { busy, problem, run } = useAction();
  const save = async () => {
    const route = source.path(withQuery("trace", { last: STEPS, until, rank }));
    const fresh = reachable ? await source.client.get<Trace>(route) : null;
    const trace = excerpt(fresh, until) ?? excerpt(await source.blockTrace, until);
    if (trace === null) throw new Error(`Nothing was saved: the job no longer has step ${formatCount(until)}.`);
    const link = document.createElement("a");
    link.href = URL.createObjectURL(new Blob([JSON.stringify(trace)], { type: "application/json" }));
    link.download = `bucketline-step-${until}.json`;
    link.click();
    URL.revokeObjectURL(link.href);
  };
  return (
    <>
      <button
        type="button"
        title={`Saves the last ${STEPS} steps as a trace that Perfetto opens`}
        disabled={disabled || busy !== null}
        onClick={() => run("Saving", save)}
      >
        <Icon name="download" />
        Trace
      </button>
      <Problem cause={problem} />
    </>
  );
}
