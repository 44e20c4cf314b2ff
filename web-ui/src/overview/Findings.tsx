import type { Finding, Summary } from "../api/records";
import { formatTime } from "../format";
import { Prose } from "../Prose";

/** The job gives no findings from fewer steps. */
const LEAST_STEPS = 12;

type OnShow = (rank: number | null, bucket: number | null) => void;

/** What stands in for findings when there are none. */
function remark({ steps, buckets }: Summary): Finding {
  const plain = { kind: "", rank: null, bucket: null };
  if (steps < LEAST_STEPS)
    return { ...plain, text: "It is too early to say.", advice: `Findings need ${LEAST_STEPS} steps under one plan.` };
  const [worst] = buckets.toSorted((left, right) => right.exposed_us - left.exposed_us);
  const text = "No rank, layer or bucket stands out.";
  if (worst === undefined || worst.exposed_us === 0) return { ...plain, text, advice: "" };
  const advice = `The longest transfer after backward is bucket ${worst.bucket}'s, at ${formatTime(worst.exposed_us)}.`;
  return { ...plain, text, advice, bucket: worst.bucket };
}

/** The causes of lost time, the costliest first, each with a way to see it in the waterfall. */
export function Findings({ summary, onShow }: { summary: Summary; onShow: OnShow }) {
  const isCalm = summary.findings.length === 0;
  return (
    <section class="card findings" aria-label="Findings">
      <h2>Why</h2>
      <ol class={isCalm ? "calm" : undefined} tabIndex={0}>
        {(isCalm ? [remark(summary)] : summary.findings).map(({ kind, text, advice, rank, bucket }) => (
          <li key={`${kind} ${rank ?? ""} ${bucket ?? ""}`}>
            <strong>
              <Prose text={text} />
            </strong>
            <p>
              <Prose text={advice} />{" "}
              {(rank ?? bucket) !== null && (
                <button type="button" class="link" onClick={() => onShow(rank, bucket)}>
                  Show {bucket === null ? `rank ${rank ?? ""}` : `bucket ${bucket}`}
                </button>
              )}
            </p>
          </li>
        ))}
      </ol>
    </section>
  );
}
