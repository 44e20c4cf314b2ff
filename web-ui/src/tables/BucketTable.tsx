import { useMemo, useState } from "preact/hooks";

import type { BucketSummary } from "../api/schema";
import type { Report } from "../feed/useStepView";
import { countOf, formatBytes, formatCount, formatNorm, formatTime } from "../format";
import { greatest } from "../numbers";
import { lossColumns } from "./lossColumns";
import { Name } from "./Parameters";
import { PLAN_COLUMNS, type PlanRow, planRows } from "./planColumns";
import { recipeWords } from "./recipeWords";
import { type Column, figures, Table } from "./Table";

const MOST_NAMES = 200;

const matching = (search: string) => (name: string) => name.toLowerCase().includes(search.trim().toLowerCase());

function columnsFor(rows: PlanRow[]): Column<PlanRow>[] {
  const most = greatest(rows.map(({ timed }) => Math.max(timed?.transfer_us.p50 ?? 0, timed?.wait_us ?? 0)));
  const time = (title: string, help: string, value: (timed: BucketSummary) => number | undefined, colour?: string) =>
    figures<PlanRow>(title, ({ timed }) => (timed && value(timed)) ?? null, formatTime, {
      help,
      bar: colour === undefined ? undefined : { colour, most },
      width: title.length > 8 ? 108 : 78,
    });
  const some = (key: "bytes_saved" | "norm") => rows.some(({ timed }) => (timed?.[key] ?? null) !== null);
  const norm = figures<PlanRow>("Norm", ({ timed }) => timed?.norm ?? null, formatNorm, {
    help: "The median norm of a rank's gradients in it",
    width: 70,
  });
  const gathers = [
    figures<PlanRow>("Gathered", ({ timed }) => timed?.bytes_gathered ?? null, formatBytes, {
      help: "The parameters that one rank receives in a step, in forward and backward together",
      width: 90,
    }),
    time("Gathering", "The median time of those gathers", (timed) => timed.gather_us ?? undefined),
  ];
  return [
    ...PLAN_COLUMNS,
    ...(rows.some(({ timed }) => typeof timed?.gather_us === "number") ? gathers : []),
    figures<PlanRow>("Sent", ({ timed }) => timed?.bytes_sent ?? null, formatBytes, { help: "By one rank", width: 82 }),
    ...(some("bytes_saved") ? lossColumns<PlanRow>(({ timed }) => timed) : []),
    ...(some("norm") ? [norm] : []),
    time("Transfer p50", "The median time transferring", (timed) => timed.transfer_us.p50, "transferring"),
    time("p99", "The 99th percentile of the time transferring", (timed) => timed.transfer_us.p99),
    figures<PlanRow>(
      "Bandwidth",
      ({ timed }) => timed?.bytes_per_second ?? null,
      (rate) => `${formatBytes(rate)}/s`,
      {
        help: "Bytes sent, over the median time transferring",
        width: 98,
      },
    ),
    time("Waiting", "The median time waiting for peers", (timed) => timed.wait_us, "waiting"),
    time(
      "Exposed",
      "The median time transferring after the last rank has ended backward",
      (timed) => timed.exposed_us,
      "exposed",
    ),
    {
      title: "Arrives last",
      help: "The parameter whose gradient most often fills the bucket",
      value: ({ timed }) => timed?.last_parameter ?? null,
      cell: ({ timed }) => <Name name={timed?.last_parameter ?? ""} />,
    },
  ];
}

interface Props {
  report: Report;
  marked: number | null;
  onMark: (bucket: number | null) => void;
}

/** The plan's buckets with what each costs. */
export function BucketTable({ report: { plan, summary }, marked, onMark }: Props) {
  const [search, setSearch] = useState("");
  const rows = useMemo(() => planRows(plan, summary.buckets), [plan, summary]);
  const columns = useMemo(() => columnsFor(rows), [rows]);
  const found = useMemo(() => rows.filter((row) => row.parameters.some(matching(search))), [rows, search]);
  const opened = marked === null ? undefined : rows[marked];
  return (
    <section class="card" aria-label="Buckets">
      <header>
        <h2>{countOf(rows.length, "bucket")}</h2>
        <p>
          plan {plan.version} · <code>{plan.bucketing}</code> · <code>{plan.reduction}</code>
        </p>
        <input
          type="search"
          aria-label="Find a parameter"
          placeholder="Find a parameter"
          value={search}
          onInput={(event) => setSearch(event.currentTarget.value)}
        />
      </header>
      <Table
        label="Bucket table"
        rows={found}
        columns={columns}
        keyOf={(row) => row.number}
        marked={marked}
        onChoose={(bucket) => onMark(bucket === marked ? null : bucket)}
      />
      {found.length === 0 && search !== "" && <p class="empty">No parameter has that in its name.</p>}
      {opened !== undefined && <Contents bucket={opened} search={search} />}
    </section>
  );
}

/** A bucket's parameters. Where there are too many to list, those that were searched for come first. */
function Contents({ bucket, search }: { bucket: PlanRow; search: string }) {
  const { number, parameters, dtype } = bucket;
  const names = parameters.length > MOST_NAMES ? parameters.filter(matching(search)) : parameters;
  const shown = names.slice(0, MOST_NAMES);
  return (
    <section class="contents" aria-label={`Bucket ${number}`}>
      <h3>
        Bucket {number}{" "}
        <span class="muted">
          {countOf(parameters.length, "parameter")} · {dtype} · {recipeWords(bucket)}
        </span>
      </h3>
      <ul>
        {shown.map((name) => (
          <li key={name}>
            <code>{name}</code>
          </li>
        ))}
        {shown.length < parameters.length && <li>and {formatCount(parameters.length - shown.length)} more</li>}
      </ul>
    </section>
  );
}
