import { useMemo } from "preact/hooks";

import type { BucketSummary } from "../api/schema";
import { lossColumns } from "../tables/lossColumns";
import { type Column, Table } from "../tables/Table";

const COLUMNS: Column<BucketSummary>[] = [
  { title: "Lossy bucket", value: (row) => row.bucket, cell: (row) => row.bucket },
  ...lossColumns<BucketSummary>((row) => row),
];

/** What each lossy bucket saves and loses, if there is one. */
export function Losses({ buckets }: { buckets: BucketSummary[] }) {
  const rows = useMemo(() => buckets.filter((row) => row.bytes_saved !== null), [buckets]);
  if (rows.length === 0) return null;
  return <Table label="Lossy buckets under the swap" rows={rows} columns={COLUMNS} keyOf={(row) => row.bucket} />;
}
