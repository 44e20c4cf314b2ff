// Keeps the list of models up to date.

import { useEffect, useState } from "preact/hooks";

import type { Client } from "../api/client";
import type { Model } from "../api/schema";
import { type Connection, connectionAfter, repeat } from "./connection";

/** The job's models. The list outlives the job, so that its last steps stay on show. */
export function useModels(client: Client): { connection: Connection; models: Model[] } {
  const [connection, setConnection] = useState<Connection>({ state: "connecting" });
  const [models, setModels] = useState<Model[]>([]);

  useEffect(
    () =>
      repeat(
        async (signal) => {
          const listed = await client.get<Model[]>("models", signal);
          if (listed.length > 0) setModels(listed);
          setConnection({ state: "live" });
        },
        (error) => setConnection(connectionAfter(error)),
      ),
    [client],
  );

  return { connection, models };
}
