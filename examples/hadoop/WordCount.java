import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import java.util.Set;
import java.util.TreeMap;

/** One task: counts the words of one archive that the lookup file lists. */
public class WordCount {
    public static void main(String[] args) throws IOException {
        // By its #name, in the working directory, as under Hadoop.
        Set<String> wanted = Set.copyOf(Files.readAllLines(Path.of("lookup")));

        // What DistributedCache.getLocalCacheArchives returned.
        String[] archives = System.getenv("JOBCACHE_ARCHIVES").split(",");
        Path archive = Path.of(archives[Integer.parseInt(System.getenv("JOB_COMPLETION_INDEX"))]);

        Map<String, Integer> counts = new TreeMap<>();
        for (String word : Files.readString(archive.resolve("text")).split("\\s+")) {
            if (wanted.contains(word)) {
                counts.merge(word, 1, Integer::sum);
            }
        }
        System.out.println(archive.getFileName() + " " + counts);
    }
}
