import { useState } from "preact/hooks";

import { setToken } from "../feed/address";
import { Shell } from "./Shell";

/** The page while it has no token that the job accepts. */
export function TokenForm({ problem }: { problem: "missing" | "wrong" }) {
  const [typed, setTyped] = useState("");
  const submit = (event: Event) => {
    event.preventDefault();
    setToken(typed.trim());
  };
  return (
    <Shell connection={{ state: "unauthorized" }}>
      <section class="card placeholder">
        <h2>{problem === "missing" ? "Token needed" : "Wrong token"}</h2>
        <p>
          Open the whole address in <code>model.dashboard_url</code>, or paste it or its token here. Each run has a new
          token unless <code>BUCKETLINE_TOKEN</code> sets one.
        </p>
        <form onSubmit={submit}>
          <input
            type="password"
            aria-label="Token"
            placeholder="Token"
            autocomplete="off"
            required
            value={typed}
            onInput={(event) => setTyped(event.currentTarget.value)}
          />
          <button type="submit">Connect</button>
        </form>
      </section>
    </Shell>
  );
}
