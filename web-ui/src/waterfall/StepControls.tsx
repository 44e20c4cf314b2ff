import type { StepView } from "../feed/useStepView";
import { Icon, IconButton } from "../shell/Icon";

interface Props {
  view: StepView;
  current: number;
  canPause: boolean;
  /** Null for a record, which has nothing to pause. */
  onTogglePause: (() => void) | null;
}

/** Pauses, and moves from step to step. */
export function StepControls({ view: { first, last, held, hold, canMove }, current, canPause, onTogglePause }: Props) {
  const isFollowing = held === null;
  return (
    <div class="controls steps">
      <div class="joined">
        <IconButton
          icon="back"
          label="Previous step"
          disabled={!canMove || current <= first}
          onClick={() => hold(current - 1)}
        />
        {onTogglePause !== null && (
          <button
            type="button"
            class={isFollowing ? "pause" : "pause primary"}
            disabled={!canPause}
            onClick={onTogglePause}
          >
            <Icon name={isFollowing ? "pause" : "play"} />
            {isFollowing ? "Pause" : "Resume"}
          </button>
        )}
        <IconButton
          icon="forward"
          label="Next step"
          disabled={!canMove || isFollowing || current >= last}
          onClick={() => hold(current + 1)}
        />
      </div>
      {onTogglePause === null && (
        <input
          type="range"
          aria-label="Step"
          min={first}
          max={last}
          value={current}
          disabled={!canMove}
          onInput={(event) => hold(event.currentTarget.valueAsNumber)}
        />
      )}
    </div>
  );
}
