import { withQuery } from "../api/client";
import type { Source } from "../feed/source";
import { Problem } from "../Problem";
import { Icon } from "../shell/Icon";
import { useAction } from "../useAction";

const STEPS = 10;

interface Props {
  source: Source;
  until: number;
  rank: number | null;
  disabled: boolean;
}

/** Saves the steps up to `until` for Perfetto. A plain link could not send the token. */
export function TraceButton({ source, until, rank, disabled }: Props) {
  const { busy, problem, run } = useAction();
  const save = async () => {
    const trace = await source.client.text(source.path(withQuery("trace", { last: STEPS, until, rank })));
    const link = document.createElement("a");
    link.href = URL.createObjectURL(new Blob([trace], { type: "application/json" }));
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
