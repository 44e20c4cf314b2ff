// The ranks' gradient norms as a few curves.

import type { Norms } from "../api/schema";
import { quantile, range } from "../numbers";

/** Each rank of a small job has one of these colours. */
const RANK_COLOURS = ["transferring", "exposed", "live", "waiting", "queued", "backward"];

export interface Curve {
  label: string;
  colour: string;
  /** One for each step. */
  values: (number | null)[];
}

/** A curve a rank. Of many ranks, the range and the middle of all, and the `picked` one. */
export function curvesOf(steps: Norms[], picked: number | null): Curve[] {
  const ofRank = (rank: number, colour: string) => ({
    label: `Rank ${rank}`,
    colour,
    values: steps.map(({ ranks }) => ranks[rank] ?? null),
  });
  const count = steps.at(-1)?.ranks.length ?? 0;
  if (count <= RANK_COLOURS.length) return range(0, count).map((rank) => ofRank(rank, RANK_COLOURS[rank] ?? "text"));

  const known = steps.map(({ ranks }) => ranks.filter((norm) => norm !== null));
  const ofAll = (label: string, share: number, colour: string) => ({
    label,
    colour,
    values: known.map((norms) => quantile(norms, share)),
  });
  const all = [ofAll("Lowest", 0, "filling"), ofAll("Median", 0.5, "transferring"), ofAll("Highest", 1, "backward")];
  return picked === null ? all : [...all, ofRank(picked, "exposed")];
}
