// Long lists draw only what is in view.

import { useLayoutEffect, useRef, useState } from "preact/hooks";

/** The part of a scrolling element's content that is in view, in pixels. */
export function useViewport() {
  const scrollerRef = useRef<HTMLDivElement>(null);
  const [viewport, setViewport] = useState({ top: 0, width: 0, height: 0 });

  useLayoutEffect(() => {
    const scroller = scrollerRef.current;
    if (scroller === null) return;
    const measure = () =>
      setViewport({ top: scroller.scrollTop, width: scroller.clientWidth, height: scroller.clientHeight });
    measure();
    const resizes = new ResizeObserver(measure);
    resizes.observe(scroller);
    scroller.addEventListener("scroll", measure);
    return () => {
      resizes.disconnect();
      scroller.removeEventListener("scroll", measure);
    };
  }, []);

  return { scrollerRef, viewport };
}
