import type { ComponentChildren } from "preact";
import { useEffect, useMemo } from "preact/hooks";

import type { Client } from "../api/client";
import type { Model } from "../api/schema";
import type { Connection } from "../feed/connection";
import { Source } from "../feed/source";
import { useFeed } from "../feed/useFeed";
import { formatCount, formatTime } from "../format";
import { FaultNotice } from "../overview/FaultNotice";
import { Stall } from "../overview/Stall";
import { Sections } from "./Sections";
import { LABELS, Shell } from "./Shell";

/** A step that is younger than this is as good as new. */
const NOTABLE_AGE_US = 2e6;
/** The tab's title names every other state. */
const CALM_STATES = ["connecting", "live", "record"];

interface Props {
  client: Client;
  model: Model;
  /** How the list of models fares. A record is not polled, so only this tells that its server is gone. */
  listing: Connection;
  picker: ComponentChildren;
}

/** The page of one model. */
export function ModelPage({ client, model, listing, picker }: Props) {
  const { run, number, record } = model;
  const source = useMemo(() => new Source(client.forRun(run), number, record), [client, run, number, record]);
  const { connection: polled, snapshot, failure: listedFailure } = useFeed(source);
  const connection = record && listing.state === "disconnected" ? listing : polled;
  const isLive = connection.state === "live";
  const status = snapshot?.status;
  const failure = status?.failure ?? listedFailure ?? model.failure;
  const stall = isLive && failure === null && status?.stalled ? status : null;
  const trouble = failure !== null && !record ? "failed" : stall && "stalled";
  const latest = snapshot?.ticks.at(-1);
  const ageUs = isLive ? (status?.last_step_age_us ?? 0) : 0;

  const state = trouble ?? connection.state;
  const title = `${CALM_STATES.includes(state) ? "" : `${LABELS[state]} · `}${model.name} · bucketline`;
  useEffect(() => {
    document.title = title;
  }, [title]);

  const about = (
    <>
      {picker}
      {latest !== undefined && (
        <span class="latest muted">
          step {formatCount(latest.step)}
          {ageUs >= NOTABLE_AGE_US && `, ${formatTime(ageUs)} ago`}
        </span>
      )}
      {isLive && !model.can_change && <span class="badge">View only</span>}
    </>
  );
  return (
    <Shell connection={connection} trouble={trouble} about={about}>
      {failure !== null && (
        <p class="notice warning" role="alert" aria-label="Failure">
          <strong>The job failed{latest !== undefined && ` after step ${formatCount(latest.step)}`}.</strong> {failure}
        </p>
      )}
      {stall !== null && <Stall status={stall} />}
      {status?.fault && <FaultNotice fault={status.fault} />}
      {record && !model.ended && (
        <p class="notice">
          <strong>This record was not closed.</strong> Its job was killed, or is still running.
        </p>
      )}
      {snapshot !== null && (
        <Sections
          key={`${run} ${number}`}
          snapshot={snapshot}
          model={model}
          reachable={["live", "silent", "record"].includes(connection.state)}
        />
      )}
    </Shell>
  );
}
