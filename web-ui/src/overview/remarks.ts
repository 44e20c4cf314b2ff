// Where the exposed time goes, as far as the job's findings do not say.

import type { Finding, Summary } from "../api/schema";
import { formatShare, formatTime } from "../format";
import { sum } from "../numbers";

/** The job gives no findings from fewer steps. */
const LEAST_STEPS = 12;
/** Less of the time than this is not worth a reader's time. */
const SMALL_SHARE = 0.03;

function remark(kind: string, text: string, advice: string, bucket: number | null = null): Finding {
  return { kind, text, advice, rank: null, bucket, parameter: null };
}

export function remarksOn({ steps, mean, exposed_share: share, buckets, findings }: Summary): Finding[] {
  if (steps < LEAST_STEPS || mean === null || share === null)
    return [remark("early", "It is too early to say.", `Findings need ${LEAST_STEPS} steps under one plan.`)];
  if (share < SMALL_SHARE)
    return [remark("small", "Communication costs little.", `A rank waits for only ${formatShare(share)} of the time.`)];
  const [longest] = buckets.toSorted((left, right) => right.exposed_us - left.exposed_us);
  if (longest === undefined) return [remark("unknown", "The cause is not known.", "No bucket's timings are kept.")];

  // The buckets have medians, which do not add up exactly, hence "about".
  const transferUs = Math.min(sum(buckets.map((bucket) => bucket.exposed_us)), mean.exposed_us);
  const parts = [
    {
      us: transferUs,
      what: "transfers after backward",
      explainedBy: ["exposed-transfer", "blocking-bucket"],
      advice: `The longest is bucket ${longest.bucket}'s, at ${formatTime(longest.exposed_us)}.`,
      bucket: longest.bucket,
    },
    {
      us: mean.exposed_us - transferUs,
      what: "waiting for peers",
      explainedBy: ["late-rank"],
      advice: "Uneven batches or shared cores make ranks late in turn. The table of ranks says how often.",
      bucket: null,
    },
  ];
  return parts
    .filter(({ us, explainedBy }) => us > 0 && !findings.some(({ kind }) => explainedBy.includes(kind)))
    .sort((left, right) => right.us - left.us)
    .map(({ us, what, advice, bucket }) => remark(what, `About ${formatTime(us)} goes to ${what}.`, advice, bucket));
}
