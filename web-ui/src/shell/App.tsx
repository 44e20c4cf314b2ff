import { useMemo, useState } from "preact/hooks";

import { Client } from "../api/client";
import { useModels } from "../feed/useModels";
import { useToken } from "../feed/useToken";
import { ModelPage } from "./ModelPage";
import { ModelPicker } from "./ModelPicker";
import { Placeholder, Shell } from "./Shell";
import { ThemeContext, useThemeChoice } from "./theme";
import { TokenForm } from "./TokenForm";

/** The whole page. */
export function App() {
  const token = useToken();
  return (
    <ThemeContext.Provider value={useThemeChoice()}>
      {token === "" ? <TokenForm problem="missing" /> : <Job key={token} token={token} />}
    </ThemeContext.Provider>
  );
}

function Job({ token }: { token: string }) {
  const client = useMemo(() => new Client(token), [token]);
  const { connection, models } = useModels(client);
  const [chosen, choose] = useState<number | null>(null);
  const model = models.find(({ number }) => number === chosen) ?? models.find(({ ended }) => !ended) ?? models.at(-1);

  if (connection.state === "unauthorized") return <TokenForm problem="wrong" />;
  if (model !== undefined) {
    const picker = <ModelPicker models={models} shown={model} onChoose={choose} />;
    return <ModelPage key={model.number} client={client} model={model} listing={connection} picker={picker} />;
  }
  return (
    <Shell connection={connection}>
      {connection.state === "live" && (
        <Placeholder title="No model yet">It appears here once the job has wrapped one.</Placeholder>
      )}
    </Shell>
  );
}
