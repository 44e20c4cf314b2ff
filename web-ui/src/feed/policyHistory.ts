// What a model's policies have done. The server keeps more of these events for a slow client than the page shows, so
// nothing needs fetching again after a loss.

import type { Fault, LogLine, Swap } from "../api/schema";

const SWAPS_KEPT = 100;
const FAULTS_KEPT = 10;
const LOG_LINES_KEPT = 256;

/** A record with a key that stays the same while the list around it moves. */
export type Keyed<T> = T & { key: number };

/** A swap that took hold. */
export type AppliedSwap = Swap & { step: number; plan_version: number };

const isApplied = (swap: Swap): swap is AppliedSwap => swap.state === "applied";

/** A history at one moment, with the newest first in each list. */
export interface PolicySnapshot {
  swaps: Swap[];
  /** The swaps that took hold, the active one first. One that waited may take hold after a later one. */
  applied: AppliedSwap[];
  /** Those of them that began a plan. An entry that only records a fault has no before and after. */
  replanned: AppliedSwap[];
  /** Faults that no swap accounts for, as the history has only a guest's first under each plan. */
  looseFaults: Keyed<Fault>[];
  log: Keyed<LogLine>[];
}

const isSameFault = (left: Fault, right: Fault | null) =>
  left.step === right?.step && left.rank === right.rank && left.policy === right.policy;

/** Collects swaps, faults and log lines. The first events may repeat what was fetched. */
export class PolicyHistory {
  private readonly swaps = new Map<number, Swap>();
  private faults: Keyed<Fault>[] = [];
  private readonly log: Keyed<LogLine>[] = [];
  /** Lines have no number, so a repeat is known by its content. */
  private mayRepeat: string[] = [];
  private nextKey = 0;
  /** Kept until something changes, so that steps alone do not redraw the lists. */
  private latest: PolicySnapshot | null = null;

  constructor(earlierSwaps: Swap[], earlierLines: LogLine[]) {
    for (const swap of earlierSwaps) this.addSwap(swap);
    for (const line of earlierLines) this.addLine(line);
    this.mayRepeat = earlierLines.map((line) => JSON.stringify(line));
  }

  addSwap(swap: Swap): void {
    if (swap.state === "pending" && this.swaps.has(swap.id)) return;
    this.latest = null;
    this.swaps.set(swap.id, swap);
    if (this.swaps.size > SWAPS_KEPT) this.swaps.delete(Math.min(...this.swaps.keys()));
    this.faults = this.faults.filter((fault) => !isSameFault(fault, swap.fault));
  }

  addFault(fault: Fault): void {
    if ([...this.swaps.values()].some((swap) => isSameFault(fault, swap.fault))) return;
    this.latest = null;
    this.faults = [{ ...fault, key: this.nextKey++ }, ...this.faults].slice(0, FAULTS_KEPT);
  }

  addLine(line: LogLine): void {
    const repeated = this.mayRepeat.indexOf(JSON.stringify(line));
    if (repeated >= 0) {
      this.mayRepeat.splice(0, repeated + 1);
      return;
    }
    this.latest = null;
    this.log.push({ ...line, key: this.nextKey++ });
    if (this.log.length > LOG_LINES_KEPT) this.log.shift();
  }

  snapshot(): PolicySnapshot {
    if (this.latest !== null) return this.latest;
    const swaps = [...this.swaps.values()].sort((left, right) => right.id - left.id);
    const applied = swaps.filter(isApplied).sort((left, right) => right.plan_version - left.plan_version);
    const replanned = applied.filter((swap, index) => swap.plan_version !== applied[index + 1]?.plan_version);
    return (this.latest = { swaps, applied, replanned, looseFaults: this.faults, log: this.log.toReversed() });
  }
}
