import type { ComponentChildren } from "preact";
import { useEffect } from "preact/hooks";

import type { Client } from "../api/client";
import type { Model } from "../api/schema";
import type { Connection } from "../feed/connection";
import { useFeed } from "../feed/useFeed";
import { useStall } from "../feed/useStall";
import { formatCount } from "../format";
import { Stall } from "../overview/Stall";
import { Sections } from "./Sections";
import { Shell } from "./Shell";

interface Props {
  client: Client;
  model: Model;
  /** How the list of models fares. A record has no stream that could tell that its server is gone. */
  listing: Connection;
  picker: ComponentChildren;
}

/** The page of one model. */
export function ModelPage({ client, model, listing, picker }: Props) {
  const { connection: stream, snapshot } = useFeed(client, model.number, model.record);
  const connection = model.record && listing.state === "disconnected" ? listing : stream;
  const isLive = connection.state === "live";
  const stall = useStall(isLive ? (snapshot?.source ?? null) : null);
  const latest = snapshot?.ticks.at(-1);

  const title = `${stall === null ? "" : "Stalled · "}${model.name} · bucketline`;
  useEffect(() => {
    document.title = title;
  }, [title]);

  const about = (
    <>
      {picker}
      {latest !== undefined && <span class="latest muted">step {formatCount(latest.step)}</span>}
      {isLive && !model.can_change && <span class="badge">View only</span>}
    </>
  );
  return (
    <Shell connection={connection} isStalled={stall !== null} about={about}>
      {stall !== null && <Stall status={stall} />}
      {model.record && !model.ended && (
        <p class="notice">
          <strong>This record was not closed.</strong> Its job was killed, or is still running.
        </p>
      )}
      {snapshot !== null && (
        <Sections snapshot={snapshot} model={model} reachable={isLive || connection.state === "record"} />
      )}
    </Shell>
  );
}
