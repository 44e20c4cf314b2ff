import { useMemo } from "preact/hooks";

import type { RankSummary, Summary } from "../api/schema";
import { countOf, formatCount, formatNorm, formatShare, formatTime } from "../format";
import { greatest } from "../numbers";
import { type Column, figures, Table } from "./Table";

function columnsFor({ ranks, job }: Summary): Column<RankSummary>[] {
  const most = greatest(ranks.flatMap((row) => [row.late_us, row.wait_before_us, row.backward_us, row.exposed_us]));
  const hosts = new Map(job?.hosts.flatMap(({ name, ranks }) => ranks.map((rank) => [rank, name] as const)));
  const hostOf = ({ rank }: RankSummary) => hosts.get(rank) ?? null;
  const skipped = figures<RankSummary>("Skipped", (row) => row.skipped_batches, formatCount, {
    help: "The batches that it skipped",
    width: 74,
  });
  const time = (title: string, help: string, value: (rank: RankSummary) => number | null, colour: string) =>
    figures(title, value, formatTime, { help, width: title.length > 8 ? 112 : 74, bar: { colour, most } });
  return [
    { title: "Rank", value: ({ rank }) => rank, cell: ({ rank }) => rank, width: 56 },
    figures<RankSummary>("Late in", ({ late_share }) => late_share, formatShare, {
      help: "The share of steps in which it was clearly behind the others",
      width: 62,
      bar: { colour: "waiting", most: 1 },
    }),
    time("Late by", "The median in those steps", ({ late_us }) => late_us || null, "waiting"),
    time("Waits before", "The median wait in collectives before backward", (row) => row.wait_before_us, "waiting"),
    time("Backward", "The median of backward's own work", ({ backward_us }) => backward_us, "backward"),
    time("Exposed", "The median wait after backward", ({ exposed_us }) => exposed_us, "exposed"),
    figures<RankSummary>("Norm", (row) => row.gradient_norm, formatNorm, {
      help: "The median norm of its own gradient",
      width: 70,
    }),
    ...(ranks.some((row) => row.skipped_batches > 0) ? [skipped] : []),
    ...(job === null ? [] : [{ title: "Host", value: hostOf, cell: hostOf }]),
  ];
}

interface Props {
  summary: Summary;
  shown: number | null;
  onShow: (rank: number | null) => void;
}

/** Who is late, how often and by how much. */
export function RankTable({ summary, shown, onShow }: Props) {
  const { ranks } = summary;
  const columns = useMemo(() => columnsFor(summary), [summary]);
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
