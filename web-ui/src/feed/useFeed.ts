// Follows one model's events, reconnecting by itself.

import { useEffect, useState } from "preact/hooks";

import { type Client, Refusal } from "../api/client";
import type { Fault, LogLine, Plan, Swap, Tick } from "../api/schema";
import { type Connection, connectionAfter, repeat } from "./connection";
import { PolicyHistory } from "./policyHistory";
import { Source } from "./source";
import { HISTORY_LENGTH, type Snapshot, Timeline } from "./timeline";

const REDRAW_MS = 300;

/** One model, as far as the page knows it. The last snapshot outlives the connection. */
export interface Feed {
  connection: Connection;
  snapshot: Snapshot | null;
}

async function catchUp(source: Source, signal: AbortSignal): Promise<Timeline> {
  const get = <T>(route: string) => source.client.get<T>(source.path(route), signal);
  const [ticks, swaps, log] = await Promise.all([
    get<Tick[]>(`history?last=${HISTORY_LENGTH}`),
    get<Swap[]>("swaps"),
    get<LogLine[]>("log"),
  ]);
  return new Timeline(source, ticks, new PolicyHistory(swaps, log));
}

/** Reads one connection to its end, and says whether the model ended with it. */
async function follow(source: Source, signal: AbortSignal, onChange: (timeline: Timeline) => void) {
  let timeline: Timeline | null = null;
  for await (const { event, data } of source.client.events(source.path("events?brief=true"), signal)) {
    if (event === "end") return true;
    // Asking for the past only after the first event leaves no gap between it and the stream.
    timeline ??= await catchUp(source, signal);
    if (event === "plan") source.addPlan(JSON.parse(data) as Plan);
    else if (event === "tick") timeline.addTick(JSON.parse(data) as Tick);
    else if (event === "skipped") timeline.addSkip((JSON.parse(data) as { step: number }).step);
    else if (event === "swap") timeline.policies.addSwap(JSON.parse(data) as Swap);
    else if (event === "fault") timeline.policies.addFault(JSON.parse(data) as Fault);
    else if (event === "log") timeline.policies.addLine(JSON.parse(data) as LogLine);
    else if (event === "lost") timeline.addLostEvents((JSON.parse(data) as { events: number }).events);
    onChange(timeline);
  }
  return false;
}

/** The feed of a model. It changes a few times a second at most, however fast steps come. */
export function useFeed(client: Client, model: number, isRecord: boolean): Feed {
  const [feed, setFeed] = useState<Feed>({ connection: { state: "connecting" }, snapshot: null });

  useEffect(() => {
    let connection: Connection = { state: "connecting" };
    let timeline: Timeline | null = null;
    let redraw: number | undefined;

    const report = (next: Connection) => {
      // A job that said goodbye is not expected to answer.
      if (connection.state === "ended" && next.state === "disconnected") return;
      const delay = connection.state === "connecting" ? 0 : REDRAW_MS;
      connection = next;
      redraw ??= window.setTimeout(() => {
        redraw = undefined;
        setFeed({ connection, snapshot: timeline?.snapshot() ?? null });
      }, delay);
    };
    const stop = repeat(
      async (signal) => {
        const hasEnded = await follow(new Source(client, model), signal, (changed) => {
          timeline = changed;
          report({ state: isRecord ? "record" : "live" });
        });
        if (hasEnded && isRecord) stop();
        else report(hasEnded ? { state: "ended" } : { state: "disconnected", cause: null });
      },
      (error) => report(error instanceof Refusal && error.status === 404 ? { state: "ended" } : connectionAfter(error)),
    );
    return () => {
      stop();
      window.clearTimeout(redraw);
    };
  }, [client, model, isRecord]);

  return feed;
}
