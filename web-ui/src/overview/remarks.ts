// Where the exposed time goes, for when none of the job's findings says so.

import type { Finding, RankSummary, Summary } from "../api/records";
import { formatShare, formatTime } from "../format";
import { sum } from "../numbers";

/** The job gives no findings from fewer steps. */
const LEAST_STEPS = 12;
/** Less of a step than this is not worth a reader's time. */
const SMALL_SHARE = 0.03;

const EXPLAINING_KINDS = ["late-rank", "exposed-transfer", "blocking-bucket"];

function remark(kind: string, text: string, advice: string, bucket: number | null = null): Finding {
  return { kind, text, advice, rank: null, bucket };
}

/** The rank that waits far less than the rest is the one that they wait for. */
function onWaiting(waitUs: number, exposedUs: number, ranks: RankSummary[]): Finding {
  const text = `About ${formatTime(waitUs)} goes to waiting for peers.`;
  const [least] = ranks.toSorted((left, right) => left.exposed_us - right.exposed_us);
  if (least === undefined || least.exposed_us > exposedUs - waitUs * 0.75)
    return remark("wait", text, "No one rank stands out. Uneven batches or shared cores make ranks take turns.");
  const advice = `Rank ${least.rank} waits least, ${formatTime(least.exposed_us)}, so it is mostly the last.`;
  return { ...remark("wait", text, advice), rank: least.rank };
}

export function remarksOn({ steps, step_us, exposed_us, buckets, ranks, findings }: Summary): Finding[] {
  if (findings.some(({ kind }) => EXPLAINING_KINDS.includes(kind))) return [];
  if (steps < LEAST_STEPS || step_us === null || exposed_us === null)
    return [remark("early", "It is too early to say.", `Findings need ${LEAST_STEPS} steps under one plan.`)];
  const share = exposed_us.p50 / Math.max(step_us.p50, 1);
  if (share < SMALL_SHARE)
    return [
      remark("small", "Communication costs little.", `The trainer waits for only ${formatShare(share)} of a step.`),
    ];
  const [longest] = buckets.toSorted((left, right) => right.exposed_us - left.exposed_us);
  if (longest === undefined)
    return [remark("forgotten", "The cause is not known.", "These steps' buckets are no longer kept.")];

  // Medians do not add up exactly, hence "about".
  const transferUs = Math.min(sum(buckets.map((bucket) => bucket.exposed_us)), exposed_us.p50);
  const waitUs = exposed_us.p50 - transferUs;
  const transfer = remark(
    "transfer",
    `About ${formatTime(transferUs)} goes to transfers after backward.`,
    `The longest is bucket ${longest.bucket}'s, at ${formatTime(longest.exposed_us)}.`,
    longest.bucket,
  );
  const parts = [
    { us: transferUs, finding: transfer },
    { us: waitUs, finding: onWaiting(waitUs, exposed_us.p50, ranks) },
  ];
  return parts
    .filter(({ us }) => us > exposed_us.p50 / 10)
    .sort((left, right) => right.us - left.us)
    .map(({ finding }) => finding);
}
