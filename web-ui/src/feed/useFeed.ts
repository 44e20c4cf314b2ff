// Follows one model's events, reconnecting by itself.

import { useEffect, useState } from "preact/hooks";

import { getEvents, getJson, Refusal } from "./api";
import { type Connection, connectionAfter, repeat } from "./connection";
import { PolicyTrail } from "./policyTrail";
import type { Fault, LogLine, Plan, Step, Swap } from "./records";
import { HISTORY_LENGTH, type Snapshot, Timeline } from "./timeline";

const REDRAW_MS = 300;

/** One model, as far as the page knows it. The last snapshot outlives the connection. */
export interface Feed {
  connection: Connection;
  snapshot: Snapshot | null;
}

/** Reads one connection to its end, and says whether the model ended with it. */
async function follow(token: string, model: number, signal: AbortSignal, onChange: (timeline: Timeline) => void) {
  let timeline: Timeline | null = null;
  for await (const { event, data } of getEvents(`models/${model}/events`, token, signal)) {
    if (event === "end") return true;
    if (timeline === null) {
      // The first event is the plan. Asking for the history only now leaves no gap between it and the stream.
      const [earlierSteps, swaps, log] = await Promise.all([
        getJson<Step[]>(`models/${model}/steps?last=${HISTORY_LENGTH}`, token, signal),
        getJson<Swap[]>(`models/${model}/swaps`, token, signal),
        getJson<LogLine[]>(`models/${model}/log`, token, signal),
      ]);
      timeline = new Timeline(JSON.parse(data) as Plan, earlierSteps, new PolicyTrail(swaps, log));
    } else if (event === "plan") timeline.setPlan(JSON.parse(data) as Plan);
    else if (event === "step") timeline.addStep(JSON.parse(data) as Step);
    else if (event === "swap") timeline.policies.addSwap(JSON.parse(data) as Swap);
    else if (event === "fault") timeline.policies.addFault(JSON.parse(data) as Fault);
    else if (event === "log") timeline.policies.addLine(JSON.parse(data) as LogLine);
    else if (event === "lost") timeline.addLostEvents((JSON.parse(data) as { events: number }).events);
    onChange(timeline);
  }
  return false;
}

/** The feed of a model. It changes a few times a second at most, however fast steps come. */
export function useFeed(token: string, model: number): Feed {
  const [feed, setFeed] = useState<Feed>({ connection: { state: "connecting" }, snapshot: null });

  useEffect(() => {
    let connection: Connection = { state: "connecting" };
    let timeline: Timeline | null = null;
    let redraw: number | undefined;

    const report = (next: Connection) => {
      // A job that said goodbye is not expected to answer.
      if (connection.state === "ended" && next.state === "disconnected") return;
      connection = next;
      redraw ??= window.setTimeout(() => {
        redraw = undefined;
        setFeed({ connection, snapshot: timeline?.snapshot() ?? null });
      }, REDRAW_MS);
    };
    const stop = repeat(
      async (signal) => {
        const hasEnded = await follow(token, model, signal, (changed) => {
          timeline = changed;
          report({ state: "live" });
        });
        report(hasEnded ? { state: "ended" } : { state: "disconnected", cause: null });
      },
      (error) => report(error instanceof Refusal && error.status === 404 ? { state: "ended" } : connectionAfter(error)),
    );
    return () => {
      stop();
      window.clearTimeout(redraw);
    };
  }, [token, model]);

  return feed;
}
