// What has arrived for one model over one connection.

import type { Tick } from "../api/schema";
import type { PolicySnapshot, PolicyHistory } from "./policyHistory";
import type { Source } from "./source";

/** The most steps in the history. */
export const HISTORY_LENGTH = 300;

/** A timeline at one moment. */
export interface Snapshot {
  source: Source;
  ticks: Tick[];
  lostEvents: number;
  policies: PolicySnapshot;
}

/** Collects events as fast as they come, so that drawing can go at its own pace. */
export class Timeline {
  /** Skipped steps whose ticks are yet to come. */
  private skippedAhead: number[] = [];
  private lostEvents = 0;

  constructor(
    readonly source: Source,
    private readonly ticks: Tick[],
    readonly policies: PolicyHistory,
  ) {}

  /** A tick may come twice, from the history and as an event. */
  addTick(tick: Tick): void {
    if (tick.step <= (this.ticks.at(-1)?.step ?? -1)) return;
    this.ticks.push({ ...tick, skipped: tick.skipped || this.skippedAhead.includes(tick.step) });
    this.skippedAhead = this.skippedAhead.filter((step) => step > tick.step);
    if (this.ticks.length > HISTORY_LENGTH) this.ticks.shift();
  }

  addSkip(step: number): void {
    const index = this.ticks.findLastIndex((tick) => tick.step === step);
    const tick = this.ticks[index];
    if (tick === undefined) this.skippedAhead = [...this.skippedAhead, step].slice(-HISTORY_LENGTH);
    else this.ticks[index] = { ...tick, skipped: true };
  }

  addLostEvents(count: number): void {
    this.lostEvents += count;
  }

  snapshot(): Snapshot {
    const { source, lostEvents } = this;
    return { source, ticks: [...this.ticks], lostEvents, policies: this.policies.snapshot() };
  }
}
