// Keeps the list of models up to date.

import { useEffect, useState } from "preact/hooks";

import { getJson } from "./api";
import { type Connection, connectionAfter, repeat } from "./connection";
import type { Model } from "./records";

/** A model that the job has, or had while the page was open. */
export interface KnownModel extends Model {
  hasEnded: boolean;
}

function merge(known: KnownModel[], listed: Model[]): KnownModel[] {
  const ended = known.filter((model) => !listed.some(({ number }) => number === model.number));
  return [
    ...ended.map((model) => ({ ...model, hasEnded: true })),
    ...listed.map((model) => ({ ...model, hasEnded: false })),
  ].sort((left, right) => left.number - right.number);
}

/** The models by number. One that ended stays, so that its last steps stay on show. */
export function useModels(token: string): { connection: Connection; models: KnownModel[] } {
  const [connection, setConnection] = useState<Connection>({ state: "connecting" });
  const [models, setModels] = useState<KnownModel[]>([]);

  useEffect(
    () =>
      repeat(
        async (signal) => {
          const listed = await getJson<Model[]>("models", token, signal);
          setModels((known) => merge(known, listed));
          setConnection({ state: "live" });
        },
        (error) => setConnection(connectionAfter(error)),
      ),
    [token],
  );

  return { connection, models };
}
