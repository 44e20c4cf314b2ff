// Follows one model, reconnecting by itself. It polls, since a stream in each tab would use up the six connections that
// a browser has to a server.

import { useEffect, useState } from "preact/hooks";

import { Refusal, withQuery } from "../api/client";
import type { Model, Updates } from "../api/schema";
import { type Connection, connectionAfter, repeat, sleep } from "./connection";
import { type Snapshot, updated } from "./snapshot";
import type { Source } from "./source";

/** How long the server holds a request that waits. Such a request hears of the job's end before its process exits. */
const WAIT_MS = 300;
/** An answer that is later than this was queued behind other tabs' requests, so the next one does not wait. */
const CROWDED_MS = 500;
const OVERDUE_MS = 4000;

/** One model, as far as the page knows it. The last snapshot outlives the connection. */
export interface Feed {
  connection: Connection;
  snapshot: Snapshot | null;
  /** What the list of models gives as the cause, if the model ended between two polls. */
  failure: string | null;
}

const CONNECTING: Feed = { connection: { state: "connecting" }, snapshot: null, failure: null };

/** A 404 alone does not say that a model has ended, as it may be a proxy's. */
async function listedState({ client, model }: Source, signal: AbortSignal): Promise<Pick<Model, "ended" | "failure">> {
  const models = await client.get<Model[]>("models", signal);
  return models.find(({ number }) => number === model) ?? { ended: true, failure: null };
}

/** Polls until the model ends, or the returned function is called. */
function follow(source: Source, onChange: (feed: Feed) => void): () => void {
  let snapshot: Snapshot | null = null;
  let failure: string | null = null;
  let latest: Connection = CONNECTING.connection;
  const report = (connection: Connection) => {
    // A retry that hangs says nothing new.
    if (connection.state !== "silent" || latest.state !== "disconnected") latest = connection;
    onChange({ connection: latest, snapshot, failure });
  };

  const pollToTheEnd = async (signal: AbortSignal) => {
    for (let wait = false; ;) {
      const began = performance.now();
      const overdue = setTimeout(() => signal.aborted || report({ state: "silent" }), OVERDUE_MS);
      try {
        // The last tick comes again, as its step may have been skipped since.
        const route: string = withQuery("updates", { since: snapshot?.ticks.at(-1)?.step ?? null, wait });
        const updates = await source.client.get<Updates>(source.path(route), signal);
        wait = performance.now() - began < WAIT_MS + CROWDED_MS;
        snapshot = await updated(source, snapshot, updates, signal);
        if (updates.ended) return;
      } finally {
        clearTimeout(overdue);
      }
      report({ state: "live" });
      // Even a timer of no length is put off in a hidden tab.
      const restMs = wait ? began + WAIT_MS / 2 - performance.now() : WAIT_MS;
      if (restMs > 0) await sleep(restMs);
    }
  };
  const stop = repeat(
    async (signal) => {
      await pollToTheEnd(signal).catch(async (error: unknown) => {
        const listed = error instanceof Refusal && error.status === 404 ? await listedState(source, signal) : null;
        if (!listed?.ended) throw error;
        failure = listed.failure;
      });
      report({ state: source.isRecord ? "record" : "ended" });
      stop();
    },
    (error) => report(connectionAfter(error)),
  );
  return stop;
}

/** The feed of a model. It changes a few times a second at most, however fast steps come. */
export function useFeed(source: Source): Feed {
  const [latest, setLatest] = useState<{ source: Source; feed: Feed } | null>(null);
  useEffect(() => follow(source, (feed) => setLatest({ source, feed })), [source]);
  return latest?.source === source ? latest.feed : CONNECTING;
}
