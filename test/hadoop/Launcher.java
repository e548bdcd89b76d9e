import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedReader;
import java.io.File;
import java.io.InputStreamReader;
import java.io.OutputStream;
import java.io.PrintStream;
import java.net.URLDecoder;
import java.net.URLEncoder;
import java.nio.file.Files;
import java.security.KeyFactory;
import java.security.KeyStore;
import java.security.cert.Certificate;
import java.security.cert.CertificateFactory;
import java.security.spec.PKCS8EncodedKeySpec;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.crypto.key.KeyProvider;
import org.apache.hadoop.fs.FSDataOutputStream;
import org.apache.hadoop.fs.FileContext;
import org.apache.hadoop.fs.FileStatus;
import org.apache.hadoop.fs.FileSystem;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.fs.permission.AclEntry;
import org.apache.hadoop.fs.permission.FsPermission;
import org.apache.hadoop.hdfs.DistributedFileSystem;
import org.apache.hadoop.hdfs.HdfsConfiguration;
import org.apache.hadoop.hdfs.MiniDFSCluster;
import org.apache.hadoop.hdfs.MiniDFSNNTopology;
import org.apache.hadoop.hdfs.server.namenode.EditLogFileOutputStream;
import org.apache.hadoop.hdfs.server.namenode.NameNode;
import org.apache.hadoop.minikdc.MiniKdc;
import org.apache.hadoop.security.UserGroupInformation;
import org.apache.hadoop.yarn.api.records.LocalResource;
import org.apache.hadoop.yarn.api.records.LocalResourceType;
import org.apache.hadoop.yarn.api.records.LocalResourceVisibility;
import org.apache.hadoop.yarn.api.records.URL;
import org.apache.hadoop.yarn.util.FSDownload;

/**
 * Runs a MiniDFSCluster in the working directory until standard input closes. A command is a line
 * of URL-encoded words. Its answer is a line with "ok" or "error", and one such word.
 */
public final class Launcher {
  private static final String NAME_SERVICE = "minidfs";

  private final File home = new File("").getAbsoluteFile();
  /** The client's core-site.xml and hdfs-site.xml. */
  private final Configuration core = new Configuration(false), site = new Configuration(false);

  /** The files that are open for writing, by path. */
  private final Map<String, OutputStream> writers = new HashMap<>();

  private MiniDFSCluster cluster;
  private Configuration clientConf;
  private DistributedFileSystem fs;

  public static void main(String[] args) throws Exception {
    PrintStream answers = System.out;
    System.setOut(System.err);
    Launcher launcher = new Launcher();
    // Commands run aside, so that the parent's death is seen even while one hangs.
    ExecutorService worker = Executors.newSingleThreadExecutor();
    try (BufferedReader input = new BufferedReader(new InputStreamReader(System.in, UTF_8))) {
      input.lines().forEach(line -> worker.execute(() -> answers.println(launcher.answer(line))));
    } finally {
      Runtime.getRuntime().halt(0);
    }
  }

  private String answer(String line) {
    try {
      String[] words =
          Arrays.stream(line.split(" ", -1)).map(word -> URLDecoder.decode(word, UTF_8)).toArray(String[]::new);
      return "ok " + URLEncoder.encode(run(words), UTF_8);
    } catch (Throwable failure) {
      failure.printStackTrace();
      return "error " + URLEncoder.encode(failure.toString(), UTF_8);
    }
  }

  private String run(String[] words) throws Exception {
    switch (words[0]) {
      case "start" ->
          start(words[1], words[2], words[3], Integer.parseInt(words[4]), Arrays.copyOfRange(words, 5, words.length));
      case "put" -> fs.copyFromLocalFile(false, true, path(words[1]), path(words[2]));
      case "get" -> fs.copyToLocalFile(false, path(words[1]), path(words[2]), true);
      case "fill" -> fill(words[1], Integer.parseInt(words[2]), Integer.parseInt(words[3]));
      case "append" -> {
        try (OutputStream out = fs.append(path(words[1]))) {
          out.write(words[2].getBytes(UTF_8));
        }
      }
      case "start-writing" -> {
        Path file = path(words[1]);
        FSDataOutputStream out = fs.exists(file) ? fs.append(file) : fs.create(file);
        // The NameNode hears of a block's first flush only, so the length that it states falls short.
        byte[] text = words[2].getBytes(UTF_8);
        out.write(text, 0, Math.max(text.length - 1, 0));
        out.hflush();
        out.write(text, Math.max(text.length - 1, 0), Math.min(text.length, 1));
        out.hflush();
        writers.put(words[1], out);
      }
      case "finish-writing" -> {
        try (OutputStream out = writers.remove(words[1])) {
          out.write(words[2].getBytes(UTF_8));
        }
      }
      case "touch" -> fs.setTimes(path(words[1]), Long.parseLong(words[2]), -1);
      case "mkdir" -> fs.mkdirs(path(words[1]));
      case "chmod" -> fs.setPermission(path(words[1]), new FsPermission(Short.parseShort(words[2], 8)));
      case "chown" -> fs.setOwner(path(words[1]), words[2], null);
      case "acl" -> fs.modifyAclEntries(path(words[1]), AclEntry.parseAclSpec(words[2], true));
      case "delete" -> fs.delete(path(words[1]), true);
      case "erasure-code" -> {
        fs.enableErasureCodingPolicy(words[2]);
        fs.setErasureCodingPolicy(path(words[1]), words[2]);
      }
      case "encrypt" -> encrypt(path(words[1]), words[2]);
      case "activate" -> activate(Integer.parseInt(words[1]));
      case "observe" -> cluster.transitionToObserver(Integer.parseInt(words[1]));
      case "stop-namenode" -> cluster.shutdownNameNode(Integer.parseInt(words[1]));
      case "addresses" -> {
        NameNode node = cluster.getNameNode(Integer.parseInt(words[1]));
        int https = node.getHttpsAddress() == null ? 0 : node.getHttpsAddress().getPort();
        return node.getNameNodeAddress().getPort() + " " + node.getHttpAddress().getPort() + " " + https;
      }
      case "token" -> {
        return fs.getDelegationToken("hdfs").encodeToUrlString();
      }
      case "count-tokens" -> {
        return Long.toString(cluster.getNamesystem().getCurrentTokensCount());
      }
      case "download" -> {
        return Long.toString(download(path(words[1]), path(words[2])));
      }
      default -> throw new IllegalArgumentException("no such command: " + words[0]);
    }
    return "";
  }

  /** Path's plain constructor would read a colon as the end of a scheme. */
  private static Path path(String text) {
    return new Path(null, null, text);
  }

  private void start(String bind, String hostName, String mode, int dataNodes, String[] properties) throws Exception {
    // MiniDFSCluster has no setting for the NameNodes' host, and writes the loopback address here.
    Configuration conf = new HdfsConfiguration() {
      @Override
      public void set(String name, String value, String source) {
        super.set(name, value.replace("127.0.0.1", bind), source);
      }
    };
    for (String address : List.of("address", "http.address", "https.address", "ipc.address")) {
      conf.set("dfs.datanode." + address, bind + ":0");
    }
    conf.set("dfs.datanode.hostname", bind);
    conf.set("dfs.namenode.https-address", bind + ":0");
    conf.set("hadoop.tmp.dir", new File(home, "tmp").getPath());
    conf.set("hadoop.security.key.provider.path", "jceks://file" + new File(home, "keys.jceks").toURI().getRawPath());
    conf.set("hadoop.security.group.mapping", "org.apache.hadoop.security.NullGroupsMapping");
    conf.setInt("dfs.replication", 1);
    conf.setBoolean("dfs.namenode.redundancy.considerLoad", false); // A striped file needs every DataNode.
    conf.setInt("dfs.client.block.write.locateFollowingBlock.initial.delay.ms", 5);
    conf.setInt("dfs.client.block.write.locateFollowingBlock.retries", 14);
    EditLogFileOutputStream.setShouldSkipFsyncForTesting(true);

    MiniDFSCluster.Builder builder = new MiniDFSCluster.Builder(conf, new File(home, "dfs"))
        .numDataNodes(dataNodes).checkDataNodeAddrConfig(true).checkDataNodeHostConfig(true);
    if (mode.equals("kerberos")) {
      startKerberos(bind, hostName);
      enableHttps(conf);
    } else {
      UserGroupInformation.setLoginUser(UserGroupInformation.createRemoteUser("hdfs"));
    }
    if (mode.equals("ha")) {
      builder.nnTopology(new MiniDFSNNTopology().addNameservice(new MiniDFSNNTopology.NSConf(NAME_SERVICE)
          .addNN(new MiniDFSNNTopology.NNConf("nn0")).addNN(new MiniDFSNNTopology.NNConf("nn1"))));
      core.set("fs.defaultFS", "hdfs://" + NAME_SERVICE);
      site.set("dfs.nameservices", NAME_SERVICE);
      site.set("dfs.ha.namenodes." + NAME_SERVICE, "nn0,nn1");
      site.set("dfs.client.failover.proxy.provider." + NAME_SERVICE,
          "org.apache.hadoop.hdfs.server.namenode.ha.ConfiguredFailoverProxyProvider");
    }
    for (String property : properties) {
      String[] pair = property.split("=", 2);
      site.set(pair[0], pair[1]);
    }
    copyClientSettings(conf);
    UserGroupInformation.setConfiguration(conf);
    cluster = builder.build();
    if (mode.equals("ha")) {
      cluster.transitionToActive(0);
    }
    cluster.waitActive();

    describeNameNodes(bind, mode.equals("ha"));
    write(core, "client-core-site.xml");
    write(site, "client-hdfs-site.xml");
    clientConf = new HdfsConfiguration(conf);
    copyClientSettings(clientConf);
    fs = (DistributedFileSystem) FileSystem.newInstance(clientConf);
  }

  private void copyClientSettings(Configuration to) {
    for (Configuration from : List.of(core, site)) {
      for (Map.Entry<String, String> entry : from) {
        to.set(entry.getKey(), entry.getValue());
      }
    }
  }

  private void describeNameNodes(String bind, boolean ha) {
    for (int i = 0; i < cluster.getNumNameNodes(); i++) {
      NameNode node = cluster.getNameNode(i);
      String suffix = ha ? "." + NAME_SERVICE + ".nn" + i : "";
      site.set("dfs.namenode.rpc-address" + suffix, bind + ":" + node.getNameNodeAddress().getPort());
      site.set("dfs.namenode.http-address" + suffix, bind + ":" + node.getHttpAddress().getPort());
      if (node.getHttpsAddress() != null) {
        site.set("dfs.namenode.https-address" + suffix, bind + ":" + node.getHttpsAddress().getPort());
      }
    }
    if (!ha) {
      core.set("fs.defaultFS", "hdfs://" + site.get("dfs.namenode.rpc-address"));
    }
  }

  private void startKerberos(String bind, String hostName) throws Exception {
    Properties settings = MiniKdc.createConf();
    settings.setProperty(MiniKdc.KDC_BIND_ADDRESS, bind);
    File directory = new File(home, "kdc");
    directory.mkdirs();
    MiniKdc kdc = new MiniKdc(settings, directory);
    kdc.start();
    File keytab = new File(home, "hdfs.keytab");
    kdc.createPrincipal(keytab, "hdfs/" + hostName, "HTTP/" + hostName);
    for (String user : List.of("alice", "bob")) {
      kdc.createPrincipal(new File(home, user + ".keytab"), user);
    }
    Files.writeString(new File(home, "krb5.conf").toPath(), """
        [libdefaults]
          default_realm = %1$s
          udp_preference_limit = 1
        [realms]
          %1$s = {
            kdc = %2$s:%3$d
          }
        """.formatted(kdc.getRealm(), bind, kdc.getPort()));
    System.setProperty("java.security.krb5.conf", "krb5.conf"); // MiniKdc's own names localhost, whatever it binds.

    core.set("hadoop.security.authentication", "kerberos");
    site.set("dfs.block.access.token.enable", "true");
    site.set("dfs.data.transfer.protection", "authentication");
    for (String daemon : List.of("dfs.namenode", "dfs.datanode")) {
      site.set(daemon + ".kerberos.principal", "hdfs/" + hostName + "@" + kdc.getRealm());
      site.set(daemon + ".keytab.file", keytab.getPath());
    }
    core.set("hadoop.http.authentication.type", "kerberos");
    core.set("hadoop.http.filter.initializers", "org.apache.hadoop.security.AuthenticationFilterInitializer");
    for (String prefix : List.of("dfs.web", "hadoop.http")) {
      site.set(prefix + ".authentication.kerberos.principal", "HTTP/" + hostName + "@" + kdc.getRealm());
      site.set(prefix + ".authentication.kerberos.keytab", keytab.getPath());
    }
  }

  /** Serves HTTPS beside HTTP, with the key and certificate that the parent left here. */
  private void enableHttps(Configuration conf) throws Exception {
    String password = "minidfs";
    Certificate certificate =
        CertificateFactory.getInstance("X.509").generateCertificate(Files.newInputStream(new File(home, "ca.crt").toPath()));
    PKCS8EncodedKeySpec key = new PKCS8EncodedKeySpec(Files.readAllBytes(new File(home, "tls.key").toPath()));
    KeyStore store = KeyStore.getInstance("JKS");
    store.load(null, null);
    store.setKeyEntry("server", KeyFactory.getInstance("EC").generatePrivate(key), password.toCharArray(),
        new Certificate[] {certificate});
    File file = new File(home, "server.jks");
    try (OutputStream out = Files.newOutputStream(file.toPath())) {
      store.store(out, password.toCharArray());
    }
    Configuration ssl = new Configuration(false);
    ssl.set("ssl.server.keystore.location", file.getPath());
    ssl.set("ssl.server.keystore.password", password);
    ssl.set("ssl.server.keystore.keypassword", password);
    write(ssl, "ssl-server.xml");
    conf.set("dfs.http.policy", "HTTP_AND_HTTPS");
    conf.setBoolean("ignore.secure.ports.for.testing", true);
  }

  private void write(Configuration conf, String name) throws Exception {
    try (OutputStream out = Files.newOutputStream(new File(home, name).toPath())) {
      conf.writeXml(out);
    }
  }

  private void activate(int index) throws Exception {
    if (cluster.getNameNode(1 - index) != null) {
      cluster.transitionToStandby(1 - index);
    }
    if (cluster.getNameNode(index).isObserverState()) {
      cluster.transitionToStandby(index);
    }
    cluster.transitionToActive(index);
    cluster.triggerHeartbeats();
  }

  private void fill(String directory, int count, int size) throws Exception {
    List<Callable<Void>> writes = new ArrayList<>();
    for (int i = 0; i < count; i++) {
      String name = "%03d/%07d".formatted(i / 1000, i);
      writes.add(() -> {
        try (OutputStream out = fs.create(path(directory + "/" + name))) {
          out.write(name.repeat(size / name.length() + 1).getBytes(UTF_8), 0, size);
        }
        return null;
      });
    }
    ExecutorService pool = Executors.newFixedThreadPool(16);
    try {
      for (Future<Void> write : pool.invokeAll(writes)) {
        write.get();
      }
    } finally {
      pool.shutdown();
    }
  }

  /** Makes a zone whose key is 16 zero bytes, and tells clients from now on that its KMS is at kms. */
  private void encrypt(Path directory, String kms) throws Exception {
    KeyProvider provider = cluster.getNamesystem().getProvider();
    if (provider.getMetadata("zone") == null) {
      provider.createKey("zone", new byte[16], KeyProvider.options(clientConf).setBitLength(128));
      provider.flush();
    }
    fs.getClient().setKeyProvider(provider);
    fs.createEncryptionZone(directory, "zone");
    Object defaults = cluster.getNameNodeRpc().getServerDefaults();
    java.lang.reflect.Field address = defaults.getClass().getDeclaredField("keyProviderUri");
    address.setAccessible(true);
    address.set(defaults, kms);
  }

  /** Localises a file or directory as a NodeManager does, and returns the nanoseconds that it took. */
  private long download(Path from, Path to) throws Exception {
    FileStatus status = fs.getFileStatus(from);
    LocalResourceType type = from.getName().endsWith(".tar.gz") ? LocalResourceType.ARCHIVE : LocalResourceType.FILE;
    LocalResource resource = LocalResource.newInstance(URL.fromPath(status.getPath()), type,
        LocalResourceVisibility.PRIVATE, status.getLen(), status.getModificationTime());
    FSDownload download = new FSDownload(FileContext.getLocalFSFileContext(clientConf), null, clientConf, to, resource);
    long start = System.nanoTime();
    download.call();
    return System.nanoTime() - start;
  }
}
