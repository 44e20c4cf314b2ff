import { useMemo, useState } from "preact/hooks";

import { Client } from "../api/client";
import type { Model } from "../api/schema";
import { useChosenModel, useToken } from "../feed/address";
import { useModels } from "../feed/useModels";
import { ModelPage } from "./ModelPage";
import { ModelPicker } from "./ModelPicker";
import { Placeholder, Shell } from "./Shell";
import { StrayDrop } from "./StrayDrop";
import { ThemeContext, useThemeChoice } from "./theme";
import { TokenForm } from "./TokenForm";

/** The whole page. */
export function App() {
  const token = useToken();
  return (
    <ThemeContext.Provider value={useThemeChoice()}>
      {token === "" ? <TokenForm problem="missing" /> : <Job key={token} token={token} />}
      <StrayDrop />
    </ThemeContext.Provider>
  );
}

/** The model to show unless the reader chooses. One that ended keeps its figures on show until another trains. */
function modelAfter(shown: Model | undefined, models: Model[]): Model | undefined {
  const training = models.find(({ ended, last_step }) => !ended && last_step !== null);
  if (shown === undefined) return training ?? models.find(({ ended }) => !ended) ?? models.at(-1);
  return shown.ended ? (training ?? shown) : shown;
}

function Job({ token }: { token: string }) {
  const client = useMemo(() => new Client(token), [token]);
  const { connection, models } = useModels(client);
  const [chosen, choose] = useChosenModel();
  const [shown, setShown] = useState<number | null>(null);
  const model =
    models.find(({ number }) => String(number) === chosen) ??
    modelAfter(
      models.find(({ number }) => number === shown),
      models,
    );
  if (model !== undefined && model.number !== shown) setShown(model.number);

  if (connection.state === "unauthorized") return <TokenForm problem="wrong" />;
  if (model !== undefined) {
    const picker = <ModelPicker models={models} shown={model} onChoose={choose} />;
    return <ModelPage client={client} model={model} listing={connection} picker={picker} />;
  }
  return (
    <Shell connection={connection}>
      {connection.state === "live" && (
        <Placeholder title="No model yet">It appears here once the job has wrapped one.</Placeholder>
      )}
    </Shell>
  );
}
