import { useState } from "preact/hooks";

import { useModels } from "../feed/useModels";
import { useToken } from "../feed/useToken";
import { ModelPage } from "./ModelPage";
import { ModelPicker } from "./ModelPicker";
import { Placeholder, Shell } from "./Shell";
import { TokenForm } from "./TokenForm";

/** The whole page. */
export function App() {
  const token = useToken();
  return token === "" ? <TokenForm problem="missing" /> : <Job key={token} token={token} />;
}

function Job({ token }: { token: string }) {
  const { connection, models } = useModels(token);
  const [chosen, choose] = useState<number | null>(null);
  const model = models.find(({ number }) => number === chosen) ?? models.find((one) => !one.hasEnded) ?? models.at(-1);

  if (model !== undefined) {
    const picker = <ModelPicker models={models} shown={model} onChoose={choose} />;
    return <ModelPage key={model.number} token={token} model={model.number} picker={picker} />;
  }
  if (connection.state === "unauthorized") return <TokenForm problem="wrong" />;
  return (
    <Shell connection={connection}>
      {connection.state === "live" && (
        <Placeholder title="No model yet">It appears here once the job has wrapped one.</Placeholder>
      )}
    </Shell>
  );
}
