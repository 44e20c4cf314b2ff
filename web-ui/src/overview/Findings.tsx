import type { Finding, Suggestion, Summary } from "../api/schema";
import { formatCount } from "../format";
import { remarksOn } from "./remarks";

interface Props {
  summary: Summary;
  onShow: (finding: Finding) => void;
  /** The oldest step that can be shown, if any can. */
  firstStep: number | null;
  onShowStep: (step: number) => void;
  /** Null where no policy can be tried. */
  onPreview: ((suggestion: Suggestion) => void) | null;
}

/** What is wrong with the gradients, and then the causes of lost time, each with a way to see it or to try a remedy. */
export function Findings({ summary, onShow, firstStep, onShowStep, onPreview }: Props) {
  const { findings } = summary;
  return (
    <section class="card findings" aria-label="Findings">
      <h2>Findings</h2>
      <ol>
        {[...findings, ...remarksOn(summary)].map((finding, index) => {
          const { kind, topic, text, advice, step, rank, bucket, parameter, suggestion } = finding;
          const key = [kind, step, rank, bucket, parameter].join();
          // A step in which the replicas differ fails, and so has no timings.
          const hasStep = step !== null && step >= (firstStep ?? Infinity) && kind !== "replicas-differ";
          return (
            <li key={key} class={index < findings.length ? topic : "remark"}>
              <strong>{text}</strong>
              <p>
                {advice}{" "}
                {(rank ?? bucket) !== null && (
                  <button type="button" class="link" onClick={() => onShow(finding)}>
                    Show {bucket === null ? `rank ${rank ?? ""}` : `bucket ${bucket}`}
                  </button>
                )}{" "}
                {hasStep && (
                  <button type="button" class="link" onClick={() => onShowStep(step)}>
                    Show step {formatCount(step)}
                  </button>
                )}
              </p>
              {suggestion !== null && onPreview !== null && (
                <button type="button" onClick={() => onPreview(suggestion)}>
                  Preview {suggestion.policy}
                </button>
              )}
            </li>
          );
        })}
      </ol>
    </section>
  );
}
