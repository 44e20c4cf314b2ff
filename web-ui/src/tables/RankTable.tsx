import { useMemo } from "preact/hooks";

import type { RankSummary } from "../api/schema";
import { countOf, formatShare, formatTime } from "../format";
import { greatest } from "../numbers";
import { type Column, figures, Table } from "./Table";

function columnsFor(ranks: RankSummary[]): Column<RankSummary>[] {
  const most = greatest(ranks.flatMap(({ late_us, backward_us, exposed_us }) => [late_us, backward_us, exposed_us]));
  const time = (title: string, help: string, value: (rank: RankSummary) => number | null, colour: string) =>
    figures(title, value, formatTime, { help, width: 74, bar: { colour, most } });
  return [
    { title: "Rank", value: ({ rank }) => rank, cell: ({ rank }) => rank, width: 56 },
    figures<RankSummary>("Late in", ({ late_share }) => late_share, formatShare, {
      help: "The share of steps in which it ended backward clearly after the others",
      width: 62,
      bar: { colour: "waiting", most: 1 },
    }),
    time("Late by", "The median in those steps", ({ late_us }) => late_us || null, "waiting"),
    time("Backward", "The median of backward's own work", ({ backward_us }) => backward_us, "backward"),
    time("Exposed", "The median wait after backward", ({ exposed_us }) => exposed_us, "exposed"),
  ];
}

interface Props {
  ranks: RankSummary[];
  shown: number | null;
  onShow: (rank: number | null) => void;
}

/** Who is late, how often and by how much. */
export function RankTable({ ranks, shown, onShow }: Props) {
  const columns = useMemo(() => columnsFor(ranks), [ranks]);
  return (
    <section class="card" aria-label="Ranks">
      <header>
        <h2>{countOf(ranks.length, "rank")}</h2>
        <p>A late rank waits little itself; the others wait for it.</p>
      </header>
      <Table
        label="Rank table"
        rows={ranks}
        columns={columns}
        keyOf={({ rank }) => rank}
        marked={shown}
        onChoose={(rank) => onShow(rank === shown ? null : rank)}
      />
    </section>
  );
}
