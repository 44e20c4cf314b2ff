import type { ComponentChildren } from "preact";
import { useContext } from "preact/hooks";

import type { Connection } from "../feed/connection";
import { IconButton } from "./Icon";
import { ThemeContext } from "./theme";

type Trouble = "stalled" | "failed";

export const LABELS: Record<Connection["state"] | Trouble, string> = {
  connecting: "Connecting",
  live: "Live",
  silent: "No answer",
  stalled: "Stalled",
  failed: "Job failed",
  record: "Record",
  disconnected: "Disconnected",
  ended: "Job ended",
  unauthorized: "Locked",
};

interface Props {
  connection: Connection;
  /** It takes the place of the state of the connection. */
  trouble?: Trouble | null;
  /** What the top bar says about the model. */
  about?: ComponentChildren;
  children: ComponentChildren;
}

/** What surrounds every state of the page: the top bar, and a notice when the figures are no longer live. */
export function Shell({ connection, trouble, about, children }: Props) {
  const { theme, toggle } = useContext(ThemeContext);
  const state = trouble ?? connection.state;
  return (
    <>
      <header class="top-bar">
        <h1>
          <img src="icon.svg" alt="" />
          <span>bucketline</span>
        </h1>
        {about}
        <span role="status" aria-label="Connection" class={`connection ${state}`}>
          {LABELS[state]}
        </span>
        {theme === "dark" ? (
          <IconButton icon="sun" label="Light theme" onClick={toggle} />
        ) : (
          <IconButton icon="moon" label="Dark theme" onClick={toggle} />
        )}
      </header>
      <main>
        {state === "silent" && (
          <p class="notice warning">
            <strong>The job does not answer.</strong> Rank 0 may be frozen, or the network slow. The figures are the
            last that came.
          </p>
        )}
        {connection.state === "disconnected" && state !== "failed" && (
          <p class="notice warning">
            <strong>No connection to the job</strong>
            {connection.cause === null ? ". It may have stopped, or the network is down" : `: ${connection.cause}`}. The
            page keeps trying.
          </p>
        )}
        {state === "ended" && (
          <p class="notice">
            <strong>The job is done with this model.</strong> No more steps will come, and the job's output says whether
            it succeeded. To look through a run afterwards, wrap the model with <code>record="run.jsonl"</code> and run{" "}
            <code>bucketline view run.jsonl</code>.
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
