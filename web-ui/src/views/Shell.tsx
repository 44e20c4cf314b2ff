import type { ComponentChildren } from "preact";

import type { Connection } from "../feed/connection";

const LABELS: Record<Connection["state"], string> = {
  connecting: "Connecting",
  live: "Live",
  disconnected: "Disconnected",
  ended: "Job ended",
  unauthorized: "Locked",
};

interface Props {
  connection: Connection;
  picker?: ComponentChildren;
  children: ComponentChildren;
}

/** What surrounds every state of the page: the top bar, and a notice when the figures are no longer live. */
export function Shell({ connection, picker, children }: Props) {
  return (
    <>
      <header class="top-bar">
        <h1>
          <img src="icon.svg" alt="" />
          bucketline
        </h1>
        {picker}
        <span role="status" class={`connection ${connection.state}`}>
          {LABELS[connection.state]}
        </span>
      </header>
      <main>
        {connection.state === "disconnected" && (
          <p class="notice warning">
            <strong>No connection to the job</strong>
            {connection.cause === null ? ". It may have stopped, or the network is down" : `: ${connection.cause}`}. The
            page keeps trying.
          </p>
        )}
        {connection.state === "ended" && (
          <p class="notice">
            <strong>The job is done with this model.</strong> No more steps will come.
          </p>
        )}
        {children}
      </main>
    </>
  );
}

/** Stands where figures will be. */
export function Placeholder({ title, children }: { title: string; children: ComponentChildren }) {
  return (
    <section class="card placeholder">
      <h2>{title}</h2>
      <p>{children}</p>
    </section>
  );
}
