// The columns for what a lossy bucket saves and loses, whether that was measured or is expected.

import { formatBytes, formatError } from "../format";
import { type Column, figures } from "./Table";

interface Loss {
  bytes_saved: number | null;
  error: number | null;
}

/** A policy may send more than the exact sum does. */
const formatSaved = (bytes: number) => (bytes < 0 ? `−${formatBytes(-bytes)}` : formatBytes(bytes));

export function lossColumns<Row>(lossOf: (row: Row) => Loss | undefined): Column<Row>[] {
  return [
    figures<Row>("Saved", (row) => lossOf(row)?.bytes_saved ?? null, formatSaved, {
      help: "How many bytes fewer a rank sends in a step than for an exact sum",
      width: 88,
    }),
    figures<Row>("Error", (row) => lossOf(row)?.error ?? null, formatError, {
      help: "The distance from the exact result, as a share of its norm",
      width: 66,
    }),
  ];
}
