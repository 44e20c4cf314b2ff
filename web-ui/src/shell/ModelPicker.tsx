import type { Model } from "../api/schema";

interface Props {
  models: Model[];
  shown: Model;
  onChoose: (model: number) => void;
}

/** The shown model's name, and a choice where there are several. */
export function ModelPicker({ models, shown, onChoose }: Props) {
  if (models.length === 1) return <span class="model">{shown.name}</span>;
  return (
    <select
      class="model"
      aria-label="Model"
      value={shown.number}
      onChange={(event) => onChoose(Number(event.currentTarget.value))}
    >
      {models.map(({ number, name, ended }) => (
        <option key={number} value={number}>
          {`${number}: ${name}${ended ? " (ended)" : ""}`}
        </option>
      ))}
    </select>
  );
}
