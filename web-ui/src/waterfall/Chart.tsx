import { useContext, useEffect, useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";

import type { Plan } from "../api/schema";
import { formatTick } from "../format";
import { ThemeContext } from "../shell/theme";
import { useViewport } from "../useViewport";
import { draw } from "./draw";
import { Labels } from "./Labels";
import type { Lane } from "./lanes";
import { Readout } from "./Readout";
import { type Cell, type Rows, VIEW_PX } from "./rows";
import { scaled, shifted, type Span, TimeAxis } from "./timeAxis";

const AXIS_PX = 22;
/** Drawn beyond each edge of the view, so that scrolling uncovers no blank. */
const MARGIN_PX = 120;
const LEAST_DRAG_PX = 6;
const RIGHT_PX = 8;

interface Props {
  plan: Plan;
  lanes: Lane[];
  rows: Rows;
  span: Span;
  /** The bucket that is picked out on every rank. */
  marked: number | null;
  onZoom: (span: Span | null) => void;
}

/** Scrolls to the row at height `y`, unless it is in view. */
function reveal(scroller: HTMLElement | null, y: number): void {
  if (scroller !== null && (y < scroller.scrollTop || y > scroller.scrollTop + VIEW_PX - AXIS_PX))
    scroller.scrollTo({ top: y - VIEW_PX / 2 });
}

/** The waterfall's picture: it scrolls, zooms and tells about the row under the pointer or the keyboard's cursor. */
export function Chart({ plan, lanes, rows, span, marked, onZoom }: Props) {
  const { scrollerRef, viewport } = useViewport();
  const canvasRef = useRef<HTMLCanvasElement>(null);
  const [pointed, point] = useState<(Cell & { x: number }) | null>(null);
  const [drag, setDrag] = useState<{ from: number; to: number } | null>(null);
  const { theme } = useContext(ThemeContext);

  const left = rows.areNamed ? Math.min(Math.round(viewport.width * 0.4), 250) : 40;
  const width = Math.max(viewport.width - left - RIGHT_PX, 1);
  const axis = useMemo(() => new TimeAxis(span, width), [span, width]);
  const top = Math.max(Math.floor(viewport.top / MARGIN_PX) - 1, 0) * MARGIN_PX;
  const bottom = Math.min(top + VIEW_PX + 3 * MARGIN_PX, rows.height);

  useLayoutEffect(() => {
    if (canvasRef.current !== null && bottom > top) draw(canvasRef.current, { lanes, rows, axis, top, bottom });
  }, [lanes, rows, axis, top, bottom, theme]);

  useEffect(() => {
    if (marked !== null) reveal(scrollerRef.current, rows.topOf({ lane: 0, bucket: marked }));
  }, [scrollerRef, rows, marked]);

  const onKeyDown = (event: KeyboardEvent) => {
    const count = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    if (event.key === "Escape") point(null);
    if (count === undefined || rows.buckets === 0) return;
    event.preventDefault();
    const cell = pointed === null ? { lane: 0, bucket: marked ?? 0 } : rows.moved(pointed, count);
    point({ ...cell, x: 0 });
    reveal(scrollerRef.current, rows.topOf(cell));
  };
  const placeOf = (event: MouseEvent) => {
    const box = (event.currentTarget as Element).getBoundingClientRect();
    return { x: event.clientX - box.left - left, y: event.clientY - box.top };
  };
  const onPointerMove = (event: PointerEvent) => {
    const { x, y } = placeOf(event);
    const cell = rows.cellAt(y);
    point(cell && { ...cell, x });
    if (drag !== null) setDrag({ ...drag, to: Math.max(x, 0) });
  };
  const onPointerDown = (event: PointerEvent) => {
    const { x } = placeOf(event);
    onPointerMove(event);
    if (event.button !== 0 || x < 0) return;
    (event.currentTarget as Element).setPointerCapture(event.pointerId);
    setDrag({ from: x, to: x });
  };
  const dragged = drag && { left: Math.min(drag.from, drag.to), width: Math.abs(drag.to - drag.from) };
  const onPointerUp = () => {
    if (dragged !== null && dragged.width >= LEAST_DRAG_PX)
      onZoom({ from: axis.timeAt(dragged.left), to: axis.timeAt(dragged.left + dragged.width) });
    setDrag(null);
  };
  const onWheel = (event: WheelEvent) => {
    const sideways = event.shiftKey ? event.deltaX + event.deltaY : event.deltaX;
    if (event.ctrlKey || event.metaKey) onZoom(scaled(span, 1.004 ** event.deltaY, axis.timeAt(placeOf(event).x)));
    else if (event.shiftKey || Math.abs(sideways) > Math.abs(event.deltaY)) onZoom(shifted(span, sideways / width));
    else return;
    event.preventDefault();
  };

  const labels = useMemo(
    () => <Labels plan={plan} lanes={lanes} rows={rows} top={top} bottom={bottom} marked={marked} />,
    [plan, lanes, rows, top, bottom, marked],
  );
  const cursor = pointed !== null && rows.has(pointed) && !dragged?.width ? pointed : null;
  return (
    <div class="chart">
      <div
        ref={scrollerRef}
        class="scroller"
        style={{ maxHeight: `${VIEW_PX + AXIS_PX}px` }}
        tabIndex={0}
        role="group"
        aria-label="Buckets over time; the up and down arrows read a row"
        onKeyDown={onKeyDown}
        onBlur={() => point(null)}
      >
        <div class="axis" role="group" aria-label="Time" style={{ height: `${AXIS_PX}px` }}>
          {axis
            .ticks()
            .filter((tick) => axis.x(tick) < width - 20)
            .map((tick) => (
              <span key={tick} style={{ left: `${left + axis.x(tick)}px` }}>
                {formatTick(tick)}
              </span>
            ))}
        </div>
        <div
          class="rows"
          style={{ height: `${rows.height}px`, "--names": `${left}px` }}
          onPointerDown={onPointerDown}
          onPointerMove={onPointerMove}
          onPointerUp={onPointerUp}
          onPointerCancel={() => setDrag(null)}
          onPointerLeave={(event) => event.pointerType === "mouse" && point(null)}
          onDblClick={() => onZoom(null)}
          onWheel={onWheel}
        >
          {labels}
          {cursor !== null && (
            <div
              class="cursor"
              style={{ top: `${rows.topOf(cursor)}px`, height: `${Math.max(rows.rowHeight, 2)}px` }}
            />
          )}
          <canvas ref={canvasRef} style={{ top: `${top}px`, width: `${width}px`, height: `${bottom - top}px` }} />
          {dragged !== null && (
            <div class="drag" style={{ left: `${left + dragged.left}px`, width: `${dragged.width}px` }} />
          )}
        </div>
      </div>
      <div aria-live="polite">
        {cursor !== null && (
          <Readout
            plan={plan}
            lane={lanes[cursor.lane]}
            bucket={cursor.bucket}
            x={left + cursor.x}
            y={AXIS_PX + rows.topOf(cursor) + rows.rowHeight - viewport.top}
          />
        )}
      </div>
    </div>
  );
}
