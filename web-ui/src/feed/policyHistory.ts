// A model's swaps, sorted for the page.

import type { Swap } from "../api/schema";

const SWAPS_SHOWN = 100;

/** A swap that took hold. */
export type AppliedSwap = Swap & { step: number; plan_version: number };

const isApplied = (swap: Swap): swap is AppliedSwap => swap.state === "applied";

/** Each list has the newest first. */
export interface PolicyHistory {
  swaps: Swap[];
  /** The swaps that took hold, the active one first. One that waited may take hold after a later one. */
  applied: AppliedSwap[];
  /** Those of them that began a plan. An entry that only records a fault has no before and after. */
  replanned: AppliedSwap[];
  /** The names that stand for more than one build. */
  rebuilt: Set<string>;
}

/** Whether both entries record a fault of one policy, with nothing changed between them. */
function isRepeat(swap: Swap, earlier: Swap | undefined): boolean {
  const gist = ({ state, bucketing, reduction, fault }: Swap) =>
    JSON.stringify([state, bucketing, reduction, fault?.policy]);
  return swap.fault !== null && earlier !== undefined && gist(swap) === gist(earlier);
}

/** Such an entry may have a new plan version, if the bucketing policy has replanned since the last swap. */
function keepsItsFaultyPolicy({ fault, bucketing, reduction }: Swap): boolean {
  return fault !== null && [bucketing?.name, reduction?.name].includes(fault.policy);
}

/** `all` has the oldest first. Of a row of like faults only the first is kept; the status counts them. */
export function historyOf(all: Swap[]): PolicyHistory {
  const swaps = all
    .filter((swap, index) => !isRepeat(swap, all[index - 1]))
    .slice(-SWAPS_SHOWN)
    .reverse();
  const applied = swaps.filter(isApplied).sort((left, right) => right.plan_version - left.plan_version);
  const changes = applied.filter((swap) => !keepsItsFaultyPolicy(swap));
  const replanned = changes.filter((swap, index) => swap.plan_version !== changes[index + 1]?.plan_version);
  const choices = swaps.flatMap(({ bucketing, reduction }) => [bucketing ?? [], reduction ?? []].flat());
  const builds = new Map(choices.map(({ name, sha256 }) => [name, sha256]));
  const rebuilt = new Set(choices.filter(({ name, sha256 }) => builds.get(name) !== sha256).map(({ name }) => name));
  return { swaps, applied, replanned, rebuilt };
}
