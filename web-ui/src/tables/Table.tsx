import type { ComponentChildren } from "preact";
import { useEffect, useMemo, useRef, useState } from "preact/hooks";

import { useViewport } from "../useViewport";

/** The same as a row's height in table.css. */
const ROW_PX = 30;
const ROWS_IN_VIEW = 12;
const SPARE_ROWS = 6;
const LEAST_TEXT_PX = 115;
/** A shorter bar would look like a comma. */
const LEAST_BAR_SHARE = 0.05;

/** A column of a table. */
export interface Column<Row> {
  title: string;
  /** What the title means. */
  help?: string;
  /** What it is sorted by; null comes last. */
  value: (row: Row) => number | string | null;
  cell: (row: Row) => ComponentChildren;
  /** Numbers are set to the right, and sorted with the greatest first. */
  isNumber?: boolean;
  /** In pixels. Columns without one share the rest. */
  width?: number;
}

interface Props<Row> {
  label: string;
  rows: Row[];
  /** The table begins sorted by the first. */
  columns: Column<Row>[];
  keyOf: (row: Row) => number;
  marked?: number | null;
  onChoose?: (key: number) => void;
}

const byText = new Intl.Collator("en", { numeric: true });

function sorted<Row>(rows: Row[], column: Column<Row> | undefined, sign: number): Row[] {
  if (column === undefined) return rows;
  return rows.toSorted((leftRow, rightRow) => {
    const [left, right] = [column.value(leftRow), column.value(rightRow)];
    if (left === null || right === null) return Number(left === null) - Number(right === null);
    return sign * (typeof left === "number" ? left - Number(right) : byText.compare(left, String(right)));
  });
}

/** A sortable table of any length. Only the rows in view exist. */
export function Table<Row>({ label, rows, columns, keyOf, marked, onChoose }: Props<Row>) {
  const { scrollerRef, viewport } = useViewport();
  const [order, setOrder] = useState({ title: columns[0]?.title, sign: 1 });
  const by = columns.find(({ title }) => title === order.title);
  const ordered = useMemo(() => sorted(rows, by, order.sign), [rows, by, order.sign]);
  const first = Math.max(Math.min(Math.floor(viewport.top / ROW_PX), rows.length - ROWS_IN_VIEW) - SPARE_ROWS, 0);
  const shown = ordered.slice(first, first + ROWS_IN_VIEW + 2 * SPARE_ROWS);
  const markedAt = ordered.findIndex((row) => keyOf(row) === marked);
  // Only a new mark scrolls: live figures reorder the rows, and must not take the reader along.
  const revealedRef = useRef(marked);
  useEffect(() => {
    const scroller = scrollerRef.current;
    if (revealedRef.current === marked || scroller === null) return;
    revealedRef.current = marked;
    const position = markedAt - scroller.scrollTop / ROW_PX;
    if (markedAt >= 0 && (position <= -1 || position > ROWS_IN_VIEW))
      scroller.scrollTo({ top: (markedAt - ROWS_IN_VIEW / 2) * ROW_PX });
  }, [scrollerRef, marked, markedAt]);
  const sortBy = ({ title, isNumber }: Column<Row>) =>
    setOrder({ title, sign: title === order.title ? -order.sign : isNumber ? -1 : 1 });

  return (
    <div
      ref={scrollerRef}
      class="table"
      style={{ maxHeight: `${(ROWS_IN_VIEW + 1.5) * ROW_PX}px` }}
      role="group"
      aria-label={label}
      tabIndex={0}
    >
      <table
        aria-rowcount={rows.length + 1}
        style={{ minWidth: `${columns.reduce((total, { width }) => total + (width ?? LEAST_TEXT_PX), 0)}px` }}
      >
        <thead>
          <tr>
            {columns.map((column) => (
              <th
                key={column.title}
                scope="col"
                class={column.isNumber ? "number" : undefined}
                style={{ width: column.width && `${column.width}px` }}
                aria-sort={column === by ? (order.sign > 0 ? "ascending" : "descending") : undefined}
              >
                <button type="button" title={column.help} onClick={() => sortBy(column)}>
                  {column.title}
                </button>
              </th>
            ))}
          </tr>
        </thead>
        <tbody>
          <tr aria-hidden="true" style={{ height: `${first * ROW_PX}px` }} />
          {shown.map((row, index) => (
            <tr
              key={keyOf(row)}
              aria-rowindex={first + index + 2}
              class={keyOf(row) === marked ? "marked" : undefined}
              onClick={() => onChoose?.(keyOf(row))}
            >
              <Cells row={row} columns={columns} isPressed={onChoose && keyOf(row) === marked} />
            </tr>
          ))}
          <tr aria-hidden="true" style={{ height: `${(rows.length - first - shown.length) * ROW_PX}px` }} />
        </tbody>
      </table>
    </div>
  );
}

/** A row's cells, which scrolling does not make anew. With `isPressed`, the first is a button. */
function Cells<Row>({ row, columns, isPressed }: { row: Row; columns: Column<Row>[]; isPressed: boolean | undefined }) {
  return useMemo(
    () => (
      <>
        {columns.map(({ title, cell, isNumber }, position) => (
          <td key={title} class={isNumber ? "number" : undefined}>
            {position === 0 && isPressed !== undefined ? (
              <button type="button" aria-pressed={isPressed}>
                {cell(row)}
              </button>
            ) : (
              cell(row)
            )}
          </td>
        ))}
      </>
    ),
    [row, columns, isPressed],
  );
}

/** A column of figures. `bar` names a colour for a bar behind each, whose full length is the value `most`. */
export function figures<Row>(
  title: string,
  value: (row: Row) => number | null,
  format: (value: number) => string,
  { help, width = 92, bar }: { help?: string; width?: number; bar?: { colour: string; most: number } } = {},
): Column<Row> {
  const cell = (row: Row) => {
    const figure = value(row);
    if (figure === null) return <span class="muted">–</span>;
    if (bar === undefined || figure <= bar.most * LEAST_BAR_SHARE) return format(figure);
    const share = `${(100 * figure) / bar.most}%`;
    return (
      <span class="meter" style={{ "--share": share, "--ink": `var(--${bar.colour})` }}>
        {format(figure)}
      </span>
    );
  };
  return { title, help, value, cell, width, isNumber: true };
}
