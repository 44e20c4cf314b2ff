// Where the lost time goes, as far as the job's findings do not say.

import type { Finding, Summary } from "../api/schema";
import { formatShare, formatTime } from "../format";
import { sum } from "../numbers";

/** The job gives no findings from fewer steps. */
const LEAST_STEPS = 12;
/** Less of the time than this is not worth a reader's time. */
const SMALL_SHARE = 0.03;

/** What the time is spent on besides transfers: after backward, and before it. */
const WAITS = {
  after: {
    what: "waiting for peers",
    advice: "Uneven batches or shared cores make ranks late in turn. The table of ranks says how often.",
  },
  before: {
    what: "collectives before backward",
    advice: "Those are the broadcast of buffers, the script's own, and the exchange between hosts that ends a step.",
  },
};
const GATHERS_ADVICE = "The table of buckets has the time of each group's gathers.";
const SHARDED_WAITS: typeof WAITS = {
  after: { what: "gathers in backward, and waiting for peers", advice: GATHERS_ADVICE },
  before: { what: "gathers in forward", advice: GATHERS_ADVICE },
};

function remark(kind: string, text: string, advice: string, bucket: number | null = null): Finding {
  return { kind, topic: "time", text, advice, step: null, rank: null, bucket, parameter: null, suggestion: null };
}

const UNSEEN = remark(
  "unseen",
  "Some waits cannot be seen.",
  'The script makes collectives on another backend, where a late rank could hide. ' +
    'With init_process_group("bucketline"), they are timed.',
);

export function remarksOn(summary: Summary): Finding[] {
  const { steps, lost_share: share, unseen_share: unseenShare, findings } = summary;
  if (steps < LEAST_STEPS || share === null)
    return [remark("early", "It is too early to say where time is lost.", `That needs ${LEAST_STEPS} steps.`)];
  const causes = share < SMALL_SHARE ? [] : causesIn(summary);
  if (unseenShare > 0) return findings.some(({ kind }) => kind === "unseen-wait") ? causes : [...causes, UNSEEN];
  if (share >= SMALL_SHARE) return causes;
  return [remark("small", "Communication costs little.", `A rank waits for only ${formatShare(share)} of the time.`)];
}

function causesIn({ mean, buckets, findings }: Summary): Finding[] {
  const [longest] = buckets.toSorted((left, right) => right.exposed_us - left.exposed_us);
  if (longest === undefined || mean === null)
    return [remark("unknown", "The cause is not known.", "No bucket's timings are kept.")];

  // The buckets have medians, which do not add up exactly, hence "about".
  const transferUs = Math.min(sum(buckets.map((bucket) => bucket.exposed_us)), mean.exposed_us);
  const waits = buckets.some((bucket) => bucket.gather_us !== null) ? SHARDED_WAITS : WAITS;
  const parts = [
    {
      us: transferUs,
      what: "transfers after backward",
      explainedBy: ["exposed-transfer", "blocking-bucket"],
      advice: `The longest is bucket ${longest.bucket}'s, at ${formatTime(longest.exposed_us)}.`,
      bucket: longest.bucket,
    },
    { us: mean.exposed_us - transferUs, ...waits.after, explainedBy: ["late-rank"], bucket: null },
    {
      us: mean.wait_before_us >= SMALL_SHARE * mean.step_us ? mean.wait_before_us : 0,
      ...waits.before,
      explainedBy: ["late-rank"],
      bucket: null,
    },
  ];
  return parts
    .filter(({ us, explainedBy }) => us > 0 && !findings.some(({ kind }) => explainedBy.includes(kind)))
    .sort((left, right) => right.us - left.us)
    .map(({ us, what, advice, bucket }) => remark(what, `About ${formatTime(us)} goes to ${what}.`, advice, bucket));
}
