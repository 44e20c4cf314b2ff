// Asks where the ranks are, which the job answers even while no step ends.

import { useEffect, useState } from "preact/hooks";

import type { Status } from "../api/schema";
import { repeat } from "./connection";
import type { Source } from "./source";

/** The status while the job is stalled; else null, as also without a `source`. */
export function useStall(source: Source | null): Status | null {
  const [stall, setStall] = useState<Status | null>(null);
  useEffect(() => {
    if (source === null) return;
    return repeat(
      async (signal) => {
        const status = await source.client.get<Status>(source.path("status"), signal);
        setStall(status.stalled ? status : null);
      },
      () => setStall(null),
    );
  }, [source]);
  return source && stall;
}
