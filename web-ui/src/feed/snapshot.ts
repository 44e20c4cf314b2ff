// What the page knows of one model.

import type { LogLine, Status, Swap, Tick, Updates } from "../api/schema";
import { historyOf, type PolicyHistory } from "./policyHistory";
import type { Source } from "./source";

/** The most steps in the history. */
export const HISTORY_LENGTH = 300;

/** A model at one moment. */
export interface Snapshot {
  source: Source;
  ticks: Tick[];
  status: Status;
  policies: PolicyHistory;
  /** Newest first. */
  log: LogLine[];
  swapEvents: number;
  logEvents: number;
  incidentEvents: number;
}

/** The `earlier` snapshot with the `updates` since. It fetches the swaps and the log if they have changed. */
export async function updated(
  source: Source,
  earlier: Snapshot | null,
  { ticks, status, ended, swap_events, log_events, incident_events }: Updates,
  signal: AbortSignal,
): Promise<Snapshot> {
  const list = <T>(route: string) => source.client.get<T[]>(source.path(route), signal);
  // A model that has ended answers nothing more.
  const isCurrent = (seen: number, now: number) => ended || seen === now;
  const [policies, log] = await Promise.all([
    earlier && isCurrent(earlier.swapEvents, swap_events) ? earlier.policies : list<Swap>("swaps").then(historyOf),
    earlier && isCurrent(earlier.logEvents, log_events)
      ? earlier.log
      : list<LogLine>("log").then((all) => all.reverse()),
  ]);
  const older = earlier?.ticks.filter(({ step }) => step < (ticks[0]?.step ?? Infinity)) ?? [];
  const all = [...older, ...ticks].slice(-HISTORY_LENGTH);
  const counts = { swapEvents: swap_events, logEvents: log_events, incidentEvents: incident_events };
  return { source, ticks: all, status, policies, log, ...counts };
}
