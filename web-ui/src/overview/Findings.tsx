import type { Summary } from "../api/schema";

import { remarksOn } from "./remarks";

type OnShow = (rank: number | null, bucket: number | null) => void;

/** The causes of lost time, the costliest first, each with a way to see it in the waterfall. */
export function Findings({ summary, onShow }: { summary: Summary; onShow: OnShow }) {
  const { findings } = summary;
  return (
    <section class="card findings" aria-label="Findings">
      <h2>Why</h2>
      <ol>
        {[...findings, ...remarksOn(summary)].map(({ kind, text, advice, rank, bucket }, index) => (
          <li key={`${kind} ${rank ?? ""} ${bucket ?? ""}`} class={index < findings.length ? undefined : "remark"}>
            <strong>{text}</strong>
            <p>
              {advice}{" "}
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
